// How a stage of weights of 8 or 16 bits comes through shared memory, in aligned 16-byte words, and
// becomes BF16. Past the last column it may give any finite weights, and past the last row
// anything.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "cuda/formats/wide_codes.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/stream/scales.cuh"

namespace octomoe::cuda::stream {

/// Where the scales of 8-bit weights apply.
enum class Scaling : std::uint8_t {
  sums,     ///< One for each step, to its products.
  ordered,  ///< The same to its weights, for Stream::ordered.
  lanes,    ///< They change within a step, so each lane's go to its weights.
};

/// `kZeros` is whether the matrix has zero points of its own.
template <class F, bool kZeros, Scaling kScaling>
class Weights {
  static constexpr bool kPerLane = kScaling == Scaling::lanes;
  static constexpr bool kPerStep = F::kScaled && !kPerLane;
  using Scales = ScaleLoader<F, kZeros, kPerLane>;

  /// The codes lie as [set][line][row][128 bytes]. A lane has as many words in a step as a row has
  /// lines in a stage.
  static constexpr int kLines = kStageCols * F::kBits / 8 / kLineBytes;
  static constexpr int kSetLineBytes = kSetOutputs * kLineBytes;
  static constexpr int kWordCols = 128 / F::kBits;

  /// Permutes the words of a line, so that the lanes of two quads read different banks, or for
  /// ldmatrix its eight rows.
  __device__ __forceinline__ static unsigned swizzle(unsigned row, unsigned line) {
    return kLines == 2 ? row % 2 * 5 : F::kFormat == Format::bf16 ? row : row % 2 + line % 2 * 2;
  }

 public:
  using Codes = F;
  static constexpr int kMathWarps = 8;
  static constexpr bool kLoadsItself = false;
  static constexpr int kCodeBytes = 2 * kLines * kSetLineBytes;
  static constexpr int kScaleBytes = Scales::kBytes;
  static constexpr bool kLargeStep = F::kBits == 16 || (F::kBits == 8 && kPerLane);
  /// Those that a loader can give to its math warp.
  static constexpr int kSpareRegisters = kPerLane || kZeros ? 8 : 16;

  /// Whether a step's products are scaled, or else go straight to the sums.
  static constexpr bool kScalesSteps = F::kScaled && kScaling == Scaling::sums;
  static constexpr LaneCols kLaneCols = F::kFormat == Format::bf16     ? LaneCols::pairs
                                        : kScaling == Scaling::ordered ? LaneCols::half_runs
                                                                       : LaneCols::run;

  /// Sixteen lanes pass the first set's matrix, and sixteen the second's. All pass the same one as
  /// `either`: with zero points, there are no registers for what the two have in common.
  class Loader {
   public:
    __device__ __forceinline__ Loader(const Source& source, const Source& either, int experts)
        : lane_(kept(lane_index())),
          codes_(source.matrix.data + own_word() * 16),
          expert_stride_bytes_(source.matrix.expert_stride_bytes),
          row_stride_bytes_(static_cast<unsigned>(source.matrix.row_stride_bytes)),
          last_set_(source.matrix.rows - kSetOutputs),
          cols_(source.matrix.cols),
          scales_(source.matrix, kZeros ? either.matrix : source.matrix, experts) {}

    /// Begins a job at that row of the lane's set.
    __device__ __forceinline__ void start(unsigned expert, int row) {
      const unsigned first = min(row, last_set_);
      job_codes_ =
          codes_ + expert * expert_stride_bytes_ + std::uint64_t{first} * row_stride_bytes_;
      if (F::kScaled) scales_.start(lane_, expert, first);
    }

    /// Starts copying a stage.
    __device__ __forceinline__ void fetch(unsigned col, Stage stage) const {
#pragma unroll
      for (unsigned skipped = 0; skipped < 8 * kLines; skipped += 16) {
        const bool exists = static_cast<int>(col + (skipped + own_word()) * kWordCols) < cols_;
        if (exists || !F::kScaled) fetch_words(col, skipped, exists, stage);
      }
      if (F::kScaled) scales_.fetch(lane_, col, cols_, stage);
    }

   private:
    /// A set's lanes copy 256 bytes of one row at a time.
    __device__ __forceinline__ unsigned own_word() const { return lane_ % 16; }

    __device__ __forceinline__ void fetch_words(unsigned col, unsigned skipped, bool exists,
                                                Stage stage) const {
      const std::uint8_t* source = job_codes_ + col / kWordCols * 16 + skipped * 16;
      const unsigned line = lane_ / 16 * kLines + (skipped + own_word()) / 8;
      std::uint32_t target = shared_address(stage.codes) + line * kSetLineBytes;
      asm("" : "+r"(target));  // Keeps the swizzle last: see cp_async_16.
      target ^= (lane_ % 8 ^ swizzle(0, line)) * 16;
#pragma unroll
      for (unsigned row = 0; row < kSetOutputs; ++row) {
        const std::uint32_t to = (target ^ swizzle(row, 0) * 16) + row * kLineBytes;
        const std::uint8_t* from = source + std::uint64_t{row} * row_stride_bytes_;
        if (exists) {
          cp_async_16(to, from, cache_policy(Evict::first));
        } else {
          cp_async_16_zfill(to, from, false);  // Stale floats might be NaN.
        }
      }
    }

    unsigned lane_;
    const std::uint8_t* codes_;
    std::uint64_t expert_stride_bytes_;
    unsigned row_stride_bytes_;
    int last_set_;
    int cols_;
    Scales scales_;
    const std::uint8_t* job_codes_ = nullptr;
  };

  /// A math lane keeps nothing from one stage to the next.
  struct Reader {
    __device__ __forceinline__ explicit Reader(const Job&) {}
    __device__ __forceinline__ void start(const Job&) const {}
    __device__ __forceinline__ float rest(int) const { return 1; }
  };

  /// The lane's scales for a stage, once it has landed.
  struct Factors {
    const typename Scales::Values* staged;
    unsigned zero_mask;
    float fetched = 1;  ///< With `kPerStep`, the one that this lane's loader brought.
    std::uint32_t own[2 * kStageSteps] = {};  ///< With `kPerLane`, as [step][set].

    template <class Rescale>
    __device__ __forceinline__ Factors(const Reader&, const core::Matrix& matrix, Stage stage, int,
                                       Rescale)
        : staged(reinterpret_cast<const Scales::Values*>(stage.scales)),
          zero_mask(matrix.zero_mask()) {
      const DType type = matrix.scales.dtype;
      if (kPerStep)
        fetched = scale_from_word(staged->bits(lane_index() / 8, lane_index() % 8), type);
      if constexpr (kPerLane) {
#pragma unroll
        for (int i = 0; i < 2 * kStageSteps; ++i)
          own[i] = staged->bits(i % 2 * 2 + i / 2, lane_index());
        ScaleConverter<F, 2>().convert(own, type);
      }
    }
  };

  /// The lane's part of a step.
  class Step {
   public:
    __device__ __forceinline__ Step(const Factors& factors, Stage stage, int step) {
#pragma unroll
      for (int set = 0; set < 2; ++set) {
#pragma unroll
        for (int i = 0; i < kLines; ++i) {
          const auto place = [&](unsigned row, unsigned line, unsigned word) {
            return stage.codes + (set * kLines + line) * kSetLineBytes + row * kLineBytes +
                   (word ^ swizzle(row, line)) * 16;
          };
          auto& words = reinterpret_cast<std::uint32_t (&)[4]>(words_[set][4 * i]);
          if constexpr (F::kFormat == Format::bf16) {
            ldmatrix_x4(words, shared_address(place(lane_index() % 8, 2 * step + i / 2,
                                                    i % 2 * 4 + lane_index() / 8)));
          } else {
            const unsigned word =
                kLaneCols == LaneCols::run ? lane_in_quad() * kLines + i : lane_in_quad() + 4 * i;
            reinterpret_cast<uint4&>(words) = *reinterpret_cast<const uint4*>(
                place(quad_index(), kLines == 2 ? step : 2 * step + word / 8, word % 8));
          }
        }
        const int place = 2 * set + step;
        scales_[set] =
            kPerStep ? __shfl_sync(kAllLanes, factors.fetched, place * kSetOutputs + quad_index())
                     : 1;
        const unsigned zero =
            kZeros ? factors.staged[1].bits(place, kPerLane ? lane_index() : quad_index()) &
                         factors.zero_mask
                   : F::kZero;
        expanders_[set] = {kPerLane ? factors.own[2 * step + set] : __float_as_uint(scales_[set]),
                           zero};
        offsets_[set] = zero_offset(zero);
      }
    }

    __device__ __forceinline__ std::uint32_t pair(int set, int index) const {
      if constexpr (kScaling != Scaling::sums) {
        return expanders_[set].pair(words_[set], index);
      } else {
        return Codec<F>::unscaled(words_[set], index, offsets_[set]);
      }
    }

    /// What the step's sum is multiplied by.
    __device__ __forceinline__ float scale(int set) const { return scales_[set]; }

   private:
    alignas(16) std::uint32_t words_[2][4 * kLines];
    std::uint32_t offsets_[2];
    Expander<F, kZeros> expanders_[2];
    float scales_[2];
  };
};

}  // namespace octomoe::cuda::stream
