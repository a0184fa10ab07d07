// The two loader warps fill the ring of stages, without a pause between items.
//
// Weights come by TMA. It cannot gather, so rows come by cp.async, eight lanes to a row, swizzled
// by hand. Rows past the item's last keep whatever the stage held: they reach only their own
// results, which are never stored.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

/// One thread's part of an item's rows. Where they lie is kept in registers: while wgmma runs, a
/// read of shared memory before each copy would make the loaders the slowest part of the kernel.
class RowLoader {
  static constexpr int kRowLanes = kStepCols / 16;
  static constexpr int kRowsAtOnce = kLoaderThreads / kRowLanes;
  static constexpr int kCopies = kTileRows / kRowsAtOnce;
  static_assert(kRowsAtOnce == 8, "a thread's swizzle is then the same for all its rows");

 public:
  __device__ __forceinline__ RowLoader(const Item& item, int thread) : thread_(thread), rows_(item.rows) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources_[i] = item.source_row[first_row() + i * kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 2; ++i) scale_sources_[i] = item.source_row[thread + i * kLoaderThreads];
  }

  __device__ __forceinline__ void load(const Fp8Rows& source, int step, Stage& stage, float* scales, int flags) const {
    if (flags & 16) return;  // KNOB
    const int word = thread_ % kRowLanes;
    const std::uint8_t* codes = source.codes + step * kStepCols + word * 16;
    const std::uint32_t target =
        shared_address(stage.rows) + first_row() * kStepCols + (word ^ first_row()) * 16;
    const auto stride = static_cast<unsigned>(source.stride);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i % 4 == 2 && i * kRowsAtOnce >= rows_) break;
      if (first_row() + i * kRowsAtOnce >= rows_) continue;
      copy_16(target + i * kRowsAtOnce * kStepCols, address(codes, sources_[i], stride));
    }
    if (flags & 4) return;  // KNOB
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = thread_ + i * kLoaderThreads;
      if (row >= rows_) continue;
      copy_4(shared_address(scales + row),
             address(source.scales + step * source.scale_step_stride, scale_sources_[i],
                     static_cast<unsigned>(source.scale_row_stride) * 4));
    }
  }

 private:
  __device__ __forceinline__ int first_row() const { return thread_ / kRowLanes; }

  /// Volatile, because products that were hoisted out of the loop would need twice the registers.
  __device__ __forceinline__ static const void* address(const void* base, unsigned row, unsigned stride_bytes) {
    const void* result;
    asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(row), "r"(stride_bytes), "l"(base));
    return result;
  }

  int thread_;
  int rows_;
  unsigned sources_[kCopies];
  unsigned scale_sources_[2];
};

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
    const RowLoader rows(item, thread);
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
      rows.load(phase == Phase::down ? params.buffers.h : params.buffers.x, step, stage,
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
