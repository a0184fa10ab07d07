// How a loader warp brings the scales of four-bit weights into a stage.
// Each of the 16 weight rows has a room for its scales, and then one for any zero points.
#pragma once

#include "cuda/formats/scale_runs.cuh"
#include "cuda/stream/stage.cuh"

namespace octomoe::cuda::stream {

inline constexpr int kRoomsBytes = 2 * kSetOutputs * kMaxRoomBytes;

/// Two lanes take each row. They share their issue slots with the math warps, so what is not the
/// usual case is worked out anew each time, and takes no registers.
template <class F, bool kZeros>
class RunLoader {
 public:
  static constexpr int kBytes = (kZeros ? 2 : 1) * kRoomsBytes;

  __device__ __forceinline__ RunLoader(const Source& source, const Source& either, int)
      : source_(source), either_(either) {}

  __device__ __forceinline__ void start(unsigned lane, unsigned expert, unsigned first_row) {
    row_ = first_row + lane / 2 % kSetOutputs;
    expert_ = expert;
    const SourceRuns& runs = source_.runs;
    whole_cols_ = find_word(lane, runs.scales, runs.scale_plan, scales_);
    if (kZeros) {
      const SourceRuns& again = unhoisted(runs, expert);
      whole_cols_ = min(whole_cols_, find_word(lane, again.zeros, again.zero_plan, zeros_));
    }
  }

  __device__ __forceinline__ void fetch(unsigned lane, unsigned col, int, Stage stage) const {
    const unsigned step = col / kStageCols * kStageSteps;
    if (static_cast<int>(col + kStageCols) > whole_cols_) [[unlikely]]
      return fetch_with_care(lane, step, stage);
    const std::uint32_t target =
        shared_address(stage.scales) + lane / 2 * kMaxRoomBytes + lane % 2 * kRunWordBytes;
    cp_async_8(target, scales_ + run_start<F>(either_.runs.scales, step));
    if (kZeros) cp_async_8(target + kRoomsBytes, zeros_ + run_start<F>(either_.runs.zeros, step));
  }

 private:
  /// Points `word` at the lane's in its row, and returns up to which column whole words may be
  /// copied. If a room has one word, both lanes copy that.
  __device__ __forceinline__ int find_word(unsigned lane, const Runs& runs, const RunPlan& plan,
                                           const std::uint8_t*& word) const {
    const unsigned offset = runs.offset(expert_, row_);
    word = runs.data +
           ((offset & -kRunWordBytes) + (lane * kRunWordBytes & plan.room - 1 & kRunWordBytes));
    return static_cast<int>(offset) <= plan.whole_offset ? plan.whole_cols : 0;
  }

  __device__ __forceinline__ void fetch_with_care(unsigned lane, unsigned step, Stage stage) const {
    const SourceRuns& runs = unhoisted(source_.runs, step);
    std::uint8_t* room = stage.scales + lane / 2 * kMaxRoomBytes;
    const auto copy = [&](const Runs& own, const RunPlan& plan, std::uint8_t* target) {
#pragma unroll 1
      for (unsigned word = lane % 2 * kRunWordBytes; word < plan.room; word += 2 * kRunWordBytes) {
        copy_run_word(own, shared_address(target) + word, own.offset(expert_, row_),
                      run_start<F>(own, step) + word);
      }
    };
    if (!either_.runs.gathered) {
      copy(runs.scales, runs.scale_plan, room);
      if (kZeros) copy(runs.zeros, runs.zero_plan, room + kRoomsBytes);
      return;
    }
#pragma unroll 1
    for (int index = lane % 2; index < 4 * kStageSteps; index += 2) {
      gather_scale<F, kZeros>(unhoisted(source_.matrix, index), either_.runs, expert_, row_, step,
                              index, room, room + kRoomsBytes);
    }
  }

  Source source_;
  Source either_;
  unsigned expert_ = 0;
  unsigned row_ = 0;
  const std::uint8_t* scales_ = nullptr;
  const std::uint8_t* zeros_ = nullptr;
  int whole_cols_ = 0;
};

/// A math lane's two rows. Rows past the matrix get anything.
template <class F, bool kZeros>
class JobReader : public RunReader<F, kZeros, 2> {
 public:
  __device__ __forceinline__ explicit JobReader(const Job& job)
      : RunReader<F, kZeros, 2>(job.sources[0].matrix, job.sources[0].runs) {
    place(job);
  }

  __device__ __forceinline__ void start(const Job& job) {
    const auto leads = [](const MatrixRuns& runs) {
      return runs.scales.leads() | runs.zeros.leads();
    };
    if (kZeros || (leads(job.sources[0].runs) | leads(job.sources[1].runs)) % kRunWordBytes != 0)
      place(job);
  }

 private:
  __device__ __forceinline__ void place(const Job& job) {
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      const unsigned room = (set * kSetOutputs + quad_index()) * kMaxRoomBytes;
      RunReader<F, kZeros, 2>::place(set, job.sources[set].runs, job.expert,
                                     job.first_rows[set] + quad_index(), room, room + kRoomsBytes);
    }
  }
};

}  // namespace octomoe::cuda::stream
