// How a stage of four-bit weights lies in shared memory, and becomes BF16. Past the last row it
// gives anything.
//
// The codes lie as [set][row][128 bytes], with the halves of odd rows swapped, so that the lanes of
// two quads read different banks. Each of the 16 rows has a room for its scales, and then one for
// any zero points.
#pragma once

#include "cuda/formats/scale_runs.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/stream/stage.cuh"

namespace octomoe::cuda::stream {

inline constexpr int kRoomsBytes = 2 * kSetOutputs * kMaxRoomBytes;

template <class F, bool kOwnZeros>
struct FourBitWeights {
  using Codes = F;
  static constexpr bool kZeros = kOwnZeros;
  /// Instruction issue is the limit. Loader warps would only add to it, and leave registers for
  /// fewer math warps to hide each other's latency.
  static constexpr int kMathWarps = 12;
  static constexpr bool kLoadsItself = true;
  static constexpr int kCodeBytes = 2 * kSetOutputs * kLineBytes;
  static constexpr int kScaleBytes = (kZeros ? 2 : 1) * kRoomsBytes;
  static constexpr bool kScalesSteps = false;
  static constexpr LaneCols kLaneCols = LaneCols::run;

  __device__ __forceinline__ static unsigned place(unsigned row, unsigned word) {
    return row * kLineBytes + (word ^ row % 2 * 4) * 16;
  }

  /// Where a lane finds the scales of its two rows.
  class Reader : public RunReader<F, kZeros, 2> {
   public:
    __device__ __forceinline__ explicit Reader(const Job& job)
        : RunReader<F, kZeros, 2>(job.sources[0].matrix, job.sources[0].runs) {
      place_rows(job);
    }

    __device__ __forceinline__ void start(const Job& job) {
      const unsigned leads =
          job.sources[0].runs.scales.leads() | job.sources[1].runs.scales.leads();
      if (kZeros || leads % kRunWordBytes != 0) place_rows(job);
      converter = {};
    }

    /// What the job's sums of that set still lack.
    __device__ __forceinline__ float rest(int set) const { return converter.rest(set); }

    ScaleConverter<F, 2> converter;

   private:
    __device__ __forceinline__ void place_rows(const Job& job) {
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        const unsigned room = (set * kSetOutputs + quad_index()) * kMaxRoomBytes;
        this->place(set, job.sources[set].runs, job.expert, job.first_rows[set] + quad_index(),
                    room, room + kRoomsBytes);
      }
    }
  };

  /// The lane's scales for the stage at `col`, once it has landed.
  struct Factors {
    const Reader& reader;
    unsigned first_step;
    std::uint32_t scales[2 * kStageSteps];  ///< As [step][set].

    /// rescale(set, factor) must multiply that set's sums so far.
    template <class Rescale>
    __device__ __forceinline__ Factors(Reader& of_job, const core::Matrix&, Stage stage,
                                       unsigned col, Rescale rescale)
        : reader(of_job), first_step(col / kStageCols * kStageSteps) {
      reader.template read<ScaleConverter<F, 2>>(stage.scales, first_step, 0, scales);
      of_job.converter.convert(scales, rescale);
    }
  };

  /// The lane's part of a step.
  class Step {
   public:
    __device__ __forceinline__ Step(const Factors& factors, Stage stage, int step) {
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        *reinterpret_cast<uint4*>(words_[set]) =
            *reinterpret_cast<const uint4*>(stage.codes + set * kSetOutputs * kLineBytes +
                                            place(quad_index(), 4 * step + lane_in_quad()));
        expanders_[set] = {factors.scales[2 * step + set],
                           factors.reader.zero(stage.scales, factors.first_step, step, set)};
      }
    }

    __device__ __forceinline__ std::uint32_t pair(int set, int index) const {
      return expanders_[set].pair(words_[set], index);
    }

   private:
    alignas(16) std::uint32_t words_[2][4];
    Expander<F, kZeros> expanders_[2];
  };
};

}  // namespace octomoe::cuda::stream
