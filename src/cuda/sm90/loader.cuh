// The two loader warps fill the ring of stages, without a pause between items.
//
// Weights come by TMA. It cannot gather, so rows come by cp.async, eight lanes to a row, swizzled
// by hand. Rows past the item's last keep whatever the stage held: they reach only their own
// results, which are never stored.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

__device__ __forceinline__ void load_rows(const Fp8Rows& source, const Item& item, int rows, int step,
                                          int thread, Stage& stage, float* scales, int flags) {
  constexpr int kRowLanes = kStepCols / 16;
  constexpr int kRowsAtOnce = kLoaderThreads / kRowLanes;
  static_assert(kRowsAtOnce == 8, "a thread's swizzle is then the same for all its rows");
  const int first_row = thread / kRowLanes;
  const int word = thread % kRowLanes;
  const std::uint8_t* codes = source.codes + step * kStepCols + word * 16;
  const std::uint32_t target = shared_address(stage.rows) + (word ^ first_row) * 16;
  const auto copy_row = [&](int row) {
    copy_16(target + row * kStepCols, codes + item.source_row[row] * source.stride);
  };
  if (rows == kTileRows) {
#pragma unroll
    for (int row = 0; row < kTileRows; row += kRowsAtOnce) copy_row(first_row + row);
  } else {
#pragma unroll 2
    for (int row = first_row; row < rows; row += kRowsAtOnce) copy_row(row);
  }
  if (flags & 4) return;  // KNOB
#pragma unroll
  for (int row = thread; row < kTileRows; row += kLoaderThreads) {
    if (row >= rows) continue;
    copy_4(shared_address(scales + row), source.scales + step * source.scale_step_stride +
                                             item.source_row[row] * source.scale_row_stride);
  }
}

/// `thread` counts from 0 within the loader warps.
__device__ __forceinline__ void load_items(const GemmParams& params, Shared& shared, int thread) {
  Ring<kStages> stages;
  for (Ring<kItems> items;; items.advance()) {
    shared.item_ready[items.index()].wait(items.filled());
    const Item& item = shared.items[items.index()];
    if (item.phase == Phase::stop) return;

    // Copied out, because the item may be reused as soon as its last stage is full.
    const Phase phase = item.phase;
    const bool paired = is_paired(params, item.phase);
    const int rows = item.rows;
    const int steps = item.steps;
    const int expert = item.expert;
    const std::uint64_t policy = cache_policy(item.weights_read_once);
    int output = item.first_output;
    int step = 0;
    int left = item.output_tiles * steps;
    const int want_at = min(left, params.schedule.lookahead);

    for (; left > 0; --left, stages.advance()) {
      Stage& stage = shared.stages[stages.index()];
      Barrier& full = shared.stage_full[stages.index()];
      if (thread == 0 && left == want_at) shared.item_wanted.arrive();
      shared.stage_empty[stages.index()].wait(stages.emptied());
      if (thread == 0) {
        full.arrive_expecting(sizeof(stage.weights));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          copy_box(stage.weights[half], half_operand(params, phase, half).map, step * kStepCols,
                   half_row(paired, output, half), expert, full, policy);
        }
      }
      __syncwarp();
      load_rows(phase == Phase::down ? params.buffers.h : params.buffers.x, item, rows, step, thread, stage,
                shared.row_scales[stages.index()], params.schedule.flags);
      full.arrive_after_copies();
      if (++step == steps) {
        step = 0;
        output += kTileOutputs;
      }
    }
  }
}

}  // namespace octomoe::cuda::sm90
