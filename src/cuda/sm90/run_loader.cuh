// How a loader warp brings the scales of its half of a tile of four-bit weights into a stage.
#pragma once

#include "cuda/formats/scale_runs.cuh"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

/// Which room a weight row of the tile has. A math warp's rows then lie in different banks.
__device__ __forceinline__ unsigned room_of(unsigned row) { return row ^ row / 32 % 4; }

/// Copies scales, or zero points. Neighbouring lanes take the words of one row, or if those are 16
/// aligned bytes, one lane takes both. Each does so in four rows that are eight apart, in one or
/// more turns.
template <class F, int kSteps>
class RunCopier {
 public:
  __device__ __forceinline__ RunCopier(const Runs& runs, const RunCopy& plan, int half)
      : runs_(runs), plan_(plan) {
    const unsigned room = half * kHalfOutputs + room_of(first_row());
    target_ = kept(plan.rooms.start + room * plan.rooms.bytes + word());
  }

  /// Begins with the weight rows from `tile_row` on.
  __device__ __forceinline__ void start(int expert, int tile_row) {
    start_ = runs_.offset(expert, tile_row + first_row());
    whole_cols_ = static_cast<int>(runs_.offset(expert, tile_row)) <= plan_.whole_offset
                      ? plan_.whole_cols
                      : 0;
  }

  __device__ __forceinline__ void copy(Stage stage, int step) const {
    const unsigned further = run_start<F>(runs_, step) + word();
    const bool whole = (step + kSteps) * kStepCols <= whole_cols_;
    const unsigned stride = plan_.stride;
    const unsigned pass_bytes = 8 * plan_.rooms.bytes;
#pragma unroll 1
    for (unsigned turn = 0, start = start_; turn >> plan_.lane_shift == 0;
         ++turn, start += stride >> plan_.lane_shift) {
      std::uint32_t target = stage.address() + (target_ ^ turn * 64);
      const std::uint8_t* source = runs_.data + ((start & -kRunWordBytes) + further);
      asm("" : "+l"(source));  // Or each address takes another addition.
      if (whole && plan_.wide) {
#pragma unroll
        for (int pass = 0; pass < 4; ++pass, source += stride)
          cp_async_16_cached(target + pass * 8 * 16, source);
      } else if (whole) {
#pragma unroll
        for (int pass = 0; pass < 4; ++pass, source += stride, target += pass_bytes)
          cp_async_8(target, source);
      } else if (whole_cols_ != 0 && !plan_.wide) {
        // The rows' ends, which lie alike in their words.
        const int left = runs_.row_bytes + start % kRunWordBytes - further;
        const unsigned bytes = min(max(left, 0), int{kRunWordBytes});
#pragma unroll
        for (int pass = 0; pass < 4; ++pass, source += stride, target += pass_bytes)
          cp_async_8(target, source, bytes);
      } else {
#pragma unroll 1
        for (unsigned i = 0; i < (plan_.wide ? 8 : 4); ++i) {
          const unsigned second = i / 4 * kRunWordBytes;
          copy_run_word(runs_, target + i % 4 * pass_bytes + second, start + i % 4 * stride,
                        further + second);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ unsigned word() const {
    return (lane_index() & (1U << plan_.lane_shift) - 1) * kRunWordBytes;
  }
  __device__ __forceinline__ unsigned first_row() const {
    const unsigned index = lane_index() >> plan_.lane_shift;
    return index % 4 * 32 + index / 4;
  }

  const Runs& runs_;
  const RunCopy& plan_;
  unsigned target_;
  unsigned start_ = 0;
  int whole_cols_ = 0;
};

template <class Tiles, int kSteps>
class RunLoader {
  using F = Tiles::Codes;

 public:
  __device__ __forceinline__ RunLoader(const Operand& operand, int half)
      : operand_(operand),
        half_(half),
        scales_(operand.runs.scales, operand.scale_copies[kSteps - 1], half),
        zeros_(operand.runs.zeros, operand.zero_copies[kSteps - 1], half) {}

  /// Begins with the weight rows from `first_row` on.
  __device__ __forceinline__ void start(int expert, int first_row) {
    scales_.start(expert, first_row);
    if (Tiles::kZeros) zeros_.start(expert, first_row);
  }

  /// Starts copying any runs of the stage from `step` on.
  __device__ __forceinline__ void copy(Stage stage, int step) const {
    if (operand_.runs.gathered) return;
    scales_.copy(stage, step);
    if (Tiles::kZeros) zeros_.copy(stage, step);
  }

  /// Brings scales that make no runs, with ordinary stores, which any lane may then commit.
  __device__ __forceinline__ void gather(Stage stage, int expert, int first_row, int step) const {
    if (!operand_.runs.gathered) return;
#pragma unroll 1
    for (int i = 0; i < kHalfOutputs / kWarp * 4 * kSteps; ++i) {
      const Operand& operand = unhoisted(operand_, i);
      const int row = i % 4 * kWarp + lane_index();
      const auto room = [&](const RunCopy& plan) {
        return stage.bytes + plan.rooms.start +
               (half_ * kHalfOutputs + room_of(row)) * plan.rooms.bytes;
      };
      gather_scale<F, Tiles::kZeros>(operand.matrix, operand.runs, expert, first_row + row, step,
                                     i / 4, room(operand.scale_copies[kSteps - 1]),
                                     room(operand.zero_copies[kSteps - 1]));
    }
    __syncwarp();
  }

 private:
  const Operand& operand_;
  int half_;
  RunCopier<F, kSteps> scales_;
  RunCopier<F, kSteps> zeros_;
};

/// Other weights' scales are not in the stage.
template <class Tiles, int kSteps>
  requires(!Tiles::kArithmetic.four_bit())
struct RunLoader<Tiles, kSteps> {
  __device__ __forceinline__ RunLoader(const Operand&, int) {}
  __device__ __forceinline__ void start(int, int) const {}
  __device__ __forceinline__ void copy(Stage, int) const {}
  __device__ __forceinline__ void gather(Stage, int, int, int) const {}
};

}  // namespace octomoe::cuda::sm90
