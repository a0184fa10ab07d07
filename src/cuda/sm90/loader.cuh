// The two loader warps fill the ring of stages, without a pause between items.
//
// Weights come by TMA, one half from each warp, and so do the rows of a wide tile if they are
// consecutive. TMA cannot gather, so other rows come by cp.async, eight lanes to a row, swizzled by
// hand. Rows past the item's last hold anything: they reach only their own results, which are never
// stored. When a cluster shares its weights, each block multicasts one half to both.
//
// These warps share their issue slots with the math warps, so each instruction here counts.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/combine_item.cuh"
#include "cuda/sm90/shared.cuh"
#include "cuda/sm90/tiles/staged_scales.cuh"

namespace octomoe::cuda::sm90 {

/// One thread's part of an item's rows. Where they lie is kept in registers: while wgmma runs, a
/// read of shared memory before each copy would make the loaders the slowest part of the kernel.
template <Format kFormat, bool kA8>
class RowLoader {
  static constexpr int kRowLanes = kPanelBytes / 16;
  static constexpr int kRowsAtOnce = kLoaderThreads / kRowLanes;
  static constexpr int kCopies = kTileRows / kRowsAtOnce;
  static_assert(kRowsAtOnce == 8, "a thread's swizzle is then the same for all its rows");

 public:
  __device__ __forceinline__ RowLoader(const Activations& source, const Item& item, int thread)
      : thread_(thread),
        rows_(uniform(item.rows)),
        stride_(static_cast<unsigned>(source.stride)),
        scale_step_stride_(static_cast<int>(source.scale_step_stride)),
        codes_(source.codes + thread % kRowLanes * 16) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources_[i] = item.source_row[first_row() + i * kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales_[i] =
          source.scales + item.source_row[thread + i * kLoaderThreads] * source.scale_row_stride;
    }
  }

  /// Copies a panel of at most `kRows` rows to that place in the stage.
  template <int kRows>
  __device__ __forceinline__ void load_codes(Stage& stage, int place, int panel,
                                             std::uint64_t policy) const {
    const std::uint32_t target = shared_address(stage.bytes) + place + first_row() * kPanelBytes +
                                 (thread_ % kRowLanes ^ first_row()) * 16;
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      const int done = i * kRowsAtOnce;
      const bool may_stop = done == 16 || done % (kRows == kTileRows ? 32 : kWarpRows) == 0;
      if (may_stop && done != 0 && done >= rows_) break;
      cp_async_16(target + done * kPanelBytes,
                  codes_ + panel * kPanelBytes + std::uint64_t{sources_[i]} * stride_, policy);
    }
  }

  __device__ __forceinline__ void load_scales(float* target) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = thread_ + i * kLoaderThreads;
      if (row < rows_) cp_async_4(shared_address(target + row), scales_[i]);
    }
  }

  __device__ __forceinline__ void advance(int steps) {
    codes_ += steps * Arithmetic{kFormat, kA8}.panels() * kPanelBytes;
    // If the products with the stride were constant, each address would take more instructions.
    stride_ += opaque_zero();
#pragma unroll
    for (const float*& scale : scales_) scale += std::int64_t{steps} * scale_step_stride_;
  }

 private:
  __device__ __forceinline__ int first_row() const { return thread_ / kRowLanes; }

  int thread_;
  int rows_;
  unsigned stride_;
  int scale_step_stride_;
  const std::uint8_t* codes_;
  const float* scales_[2];
  unsigned sources_[kCopies];
};

/// `half` is which of the loader warps this is.
template <class Tiles>
__device__ __forceinline__ void load_items(const GemmParams& params, Shared& shared, int half) {
  constexpr Format kFormat = Tiles::kFormat;
  constexpr bool kA8 = Tiles::kA8;
  constexpr Arithmetic kArithmetic{kFormat, kA8};
  constexpr int kWeightBytes = kArithmetic.weight_bytes();
  constexpr int kPanels = kArithmetic.panels();
  constexpr int kHalfPanel = Stage::kPanelSize / 2;
  Ring<kStages> stages;
  Ring<kStages> shared_stages;
  const bool multicasts = half == cluster_rank();
  for (Ring<kItems> items;; items.advance()) {
    shared.item_ready[items.index()].wait(items.filled());
    const Item& item = shared.items[items.index()];
    // All is copied out, because the item may be reused as soon as its last stage is full.
    const auto phase = static_cast<Phase>(uniform(static_cast<int>(item.phase)));
    if (phase == Phase::stop) return;
    if (phase == Phase::combine) {
      load_pieces(params, shared, item, half, stages);
      continue;
    }
    const bool down = phase == Phase::down;
    RowLoader<kFormat, kA8> rows(down ? params.buffers.h : params.buffers.x, item,
                                 half * kWarp + lane_index());
    const bool boxed = has_sorted_rows(params, phase) && uniform(item.rows) > kMaxNarrowRows;
    const Operand& operand = half_operand(params, phase, half);
    const CUtensorMap& map = operand.map;
    const int lead_bytes = kA8 ? operand.lead_cols : 0;
    const bool weights_shared = uniform(item.weights_shared);
    const int row_bytes = uniform(item.steps) * kWeightBytes;
    const int expert = uniform(item.expert);
    const int first_row = uniform(item.first_row);
    const std::uint64_t policy = cache_policy(
        uniform(item.weights_read_once) && operand.evicts_early ? Evict::first : Evict::normal);
    int output =
        half_row(is_gated(params, phase), uniform(item.first_output), half) - operand.lead_rows;
    const bool doubled =
        kArithmetic.doubles_steps() && may_double_steps(params, uniform(item.rows));
    int left = uniform(item.output_tiles * (doubled ? (item.steps + 1) / 2 : item.steps));
    const int want_at = min(left, kLookaheadSteps);
    const std::uint64_t row_policy =
        cache_policy(params.buffers.keep_in_l2 ? Evict::last : Evict::normal);
    if (boxed) fence_proxy_async_global();  // Other blocks wrote the rows with ordinary stores.
    stages.count = uniform(stages.count);
    shared_stages.count = uniform(shared_stages.count);

    const bool staged =
        Tiles::kStagesScales && params.stages_scales && uniform(item.rows) <= kMaxStagedRows;
#pragma unroll 1
    for (int byte = 0; doubled && left > 0; --left, stages.advance()) {
      Stage& stage = shared.stages[stages.index()];
      Mbarrier& full = shared.stage_full[stages.index()];
      if (left == want_at && elect_one()) shared.item_wanted.arrive();
      shared.stage_empty[stages.index()].wait(stages.emptied());
      if (elect_one()) {
        full.arrive_expect_tx(Stage::kPanelSize);
        tma_load(stage.bytes + half * Stage::kPanelSize, operand.doubled_map, byte, output, expert,
                 full, policy);
      }
#pragma unroll
      for (int panel = 0; panel < 2 * kPanels; ++panel) {
        if (panel == kPanels && byte + kWeightBytes == row_bytes) break;
        rows.template load_codes<kMaxDoubledRows>(stage, Stage::doubled_panel(panel), panel,
                                                  row_policy);
      }
      if (staged) {
        const ScaleRuns& runs = operand.scale_runs;
        stage_scales(runs, stage, half, expert, output, byte / kPanelBytes * runs.stage_bytes);
      }
      full.arrive_after_cp_async();
      byte += 2 * kWeightBytes;
      rows.advance(2);
      if (byte >= row_bytes) {
        rows.advance(-byte / kWeightBytes);
        byte = 0;
        output += kTileOutputs;
      }
    }
    if (doubled) continue;
#pragma unroll 1
    for (int byte = 0; left > 0; --left, stages.advance()) {
      Stage& stage = shared.stages[stages.index()];
      Mbarrier& full = shared.stage_full[stages.index()];
      Mbarrier& peer_empty = shared.peer_empty[shared_stages.index()];
      std::uint8_t* weights = stage.bytes + Stage::weights(kArithmetic, half * kHalfOutputs);
      if (left == want_at && elect_one()) shared.item_wanted.arrive();
      shared.stage_empty[stages.index()].wait(stages.emptied());
      if (elect_one()) {
        full.arrive_expect_tx(kHalfOutputs * kWeightBytes + (boxed ? kPanels * kHalfPanel : 0));
        if (!weights_shared) {
          tma_load(weights, map, byte - lead_bytes, output, expert, full, policy);
        } else if (!multicasts) {
          arrive_at_peer(peer_empty);
        }
#pragma unroll
        for (int panel = 0; boxed && panel < kPanels; ++panel) {
          tma_load(stage.bytes + Stage::panel(panel) + half * kHalfPanel,
                   down ? params.h_map : params.x_map,
                   byte * (kPanels * kPanelBytes / kWeightBytes) + panel * kPanelBytes,
                   first_row + half * kTileRows / 2, 0, full, row_policy);
        }
      }
#pragma unroll
      for (int panel = 0; !boxed && panel < kPanels; ++panel)
        rows.template load_codes<kTileRows>(stage, Stage::panel(panel), panel, row_policy);
      if (kArithmetic.scales_rows()) rows.load_scales(shared.row_scales[stages.index()]);
      full.arrive_after_cp_async();
      if (weights_shared) {
        if (multicasts) {
          peer_empty.wait(shared_stages.filled());
          if (elect_one())
            tma_load_multicast(weights, map, byte - lead_bytes, output, expert, full, policy);
        }
        shared_stages.advance();
      }
      byte += kWeightBytes;
      rows.advance(1);
      if (byte == row_bytes) {
        byte = 0;
        rows.advance(-row_bytes / kWeightBytes);
        output += kTileOutputs;
      }
    }
  }
}

}  // namespace octomoe::cuda::sm90
