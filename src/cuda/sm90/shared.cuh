// The GEMM kernel's shared memory: a ring of stages, a ring of work items, and their barriers.
#pragma once

#include <cstdint>
#include <iterator>

#include "core/activation.h"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/params.h"

namespace octomoe::cuda::sm90 {

inline constexpr int kStages = 4;
inline constexpr int kItems = 3;  ///< One being multiplied, one loaded and one scheduled.

/// How far a cluster's first block may claim ahead of its second.
inline constexpr int kTickets = 2;

inline constexpr int kGroupThreads = 128;  ///< A warpgroup.
inline constexpr int kMathWarps = 8;
inline constexpr int kLoaderThreads = 2 * kWarp;

/// A narrow tile's activations are transposed through shared memory this many rows at a time.
inline constexpr int kTransposeRows = 16;

/// The scheduler describes the next item during this many steps. With 16 nothing was faster.
inline constexpr int kLookaheadSteps = 8;

/// A slot, as a combine item sees it.
struct alignas(8) Term {
  int row;  ///< Of the partial results, or -1 if the slot is skipped.
  float weight;
};

/// A tile's output terms take the room of this many steps' weight scales.
inline constexpr int kTermSteps = 2 * kScaleRows;
static_assert((kMaxTermTiles - 1) * kTermSteps <= kMaxItemSteps);

/// One row tile times one or more tiles of weights, or some rows of the output to combine.
struct alignas(16) Item {
  union {
    /// With a8, for each step of each output tile, the scale of each kScaleRows weight rows. The
    /// output terms fill it from its other end, since only an item of few steps has several tiles.
    float weight_scales[kMaxItemSteps + kTermSteps + 2 * kMinItemSteps][kTileOutputs / kScaleRows];
    Term terms[kMaxCombineSlots];
  };
  int source_row[kTileRows];        ///< Of x or h.
  float routing_weight[kTileRows];  ///< For gate/up.
  Phase phase;
  int expert;
  int first_row;  ///< Among the sorted rows, or those of the output.
  int rows;
  int first_output;  ///< The first weight row.
  int output_tiles;
  int steps;          ///< Of each output tile.
  int awaited_items;  ///< Down and combine start when `awaited` reaches this.
  int* awaited;
  int* published;  ///< What it adds one to when it has finished, or null.
  bool has_output_terms;
  bool weights_shared;  ///< With the cluster's other block.
  bool weights_read_once;
  core::ExpertActivation activation;

  /// A scale and a bias for each output of a tile; set only with `has_output_terms`.
  __device__ const float2* output_terms(int tile) const {
    return reinterpret_cast<const float2*>(std::end(weight_scales) - (tile + 1) * kTermSteps);
  }
  __device__ float2* output_terms(int tile) {
    return reinterpret_cast<float2*>(std::end(weight_scales) - (tile + 1) * kTermSteps);
  }
};

/// One step of both operands. Rows of 128 bytes have the 128-byte swizzle.
struct alignas(1024) Stage {
  static constexpr int kPanelSize = kTileRows * kPanelBytes;

  std::uint8_t bytes[3 * kPanelSize];

  /// Where weight row `row` of the tile starts.
  __device__ static constexpr int weights(Arithmetic arithmetic, int row) {
    return row * arithmetic.weight_bytes();
  }
  /// Where a panel of activations starts. With two, the weights take only a third of the stage.
  __device__ static constexpr int panel(int index) { return (2 - index) * kPanelSize; }
  /// The same with two steps, whose weights take two thirds.
  __device__ static constexpr int doubled_panel(int index) {
    return 2 * kPanelSize + index * kMaxDoubledRows * kPanelBytes;
  }
};

struct Shared {
  Stage stages[kStages];
  float row_scales[kStages][kTileRows];
  /// The padding spreads a fragment's columns over the banks.
  float transposed[kTransposeRows][kHalfOutputs + 4];
  Item items[kItems];
  int tickets[kTickets];  ///< From the cluster's first block.

  Mbarrier stage_full[kStages];   ///< The stage and its row scales have landed.
  Mbarrier stage_empty[kStages];  ///< Every math warp has read them.
  Mbarrier item_ready[kItems];    ///< The item is described, and its input rows exist.
  Mbarrier item_done[kItems];     ///< Every math warp has stored its results.
  Mbarrier item_free[kItems];     ///< Nobody reads the item any more.
  Mbarrier item_wanted;           ///< Both loaders are near the end of their item.
  Mbarrier ticket_sent[kTickets];
  Mbarrier ticket_read[kTickets];
  Mbarrier peer_empty[kStages];  ///< The other block is ready for a stage of shared weights.

  __device__ void init_barriers() {
    for (int i = 0; i < kStages; ++i) {
      stage_full[i].init(kLoaderThreads + 2);
      stage_empty[i].init(kMathWarps * kWarp);
      peer_empty[i].init(1);
    }
    for (int i = 0; i < kItems; ++i) {
      item_ready[i].init(kWarp);
      item_done[i].init(kMathWarps * kWarp);
      item_free[i].init(1);
    }
    for (int i = 0; i < kTickets; ++i) {
      ticket_sent[i].init(1);
      ticket_read[i].init(1);
    }
    item_wanted.init(2);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_proxy_async_shared();
  }
};

static_assert(sizeof(Shared) <= 227 << 10);

/// What a math warp's tile is made from.
struct Start {
  const GemmParams& params;
  const Item& item;
  Phase phase;
  int output_tile;
  int warp;  ///< Among the math warps.
};

/// What a tile adds to its sums. It calls release() as soon as it has finished with the stage.
struct Step {
  const Stage& stage;
  const float* row_scales;     ///< With a8 or FP16.
  const float* weight_scales;  ///< With a8.
  Mbarrier& empty;
  bool has_second;  ///< Whether a stage with room for two steps has both.

  __device__ __forceinline__ void release() const { empty.arrive_as_warp(); }

  /// An arrival does not wait for earlier reads, and TMA overtakes them when it only fills in
  /// zeros. This waits for a value made from them, which is 3% faster than a proxy fence.
  __device__ __forceinline__ void release_after(unsigned value) const {
    (&empty)[value & opaque_zero()].arrive_as_warp();
  }
};

__device__ __forceinline__ const Operand& half_operand(const GemmParams& params, Phase phase,
                                                       int half) {
  return params.operands[phase == Phase::down ? 2 : half];
}

/// The first weight row of half `half` of an output tile.
__device__ __forceinline__ int half_row(bool gated, int first_output, int half) {
  return gated ? first_output : first_output + half * kHalfOutputs;
}

/// Whether an item's two halves are the same rows of gate and up, not consecutive rows of one
/// matrix.
__device__ __forceinline__ bool is_gated(const Params& params, Phase phase) {
  return phase == Phase::gate_up && params.layer.activation.gated;
}

/// The steps in each stage, for the form of tile that has that many rows.
OCTOMOE_INLINE constexpr int stage_steps(Arithmetic arithmetic, int tile_rows) {
  return arithmetic.doubles_steps() && tile_rows <= kMaxDoubledRows ? 2 : 1;
}

/// Whether an item of that many rows has two steps in each stage, if its arithmetic allows. The
/// blocks of a cluster must stay at the same stage.
__device__ __forceinline__ bool may_double_steps(const GemmParams& params, int rows) {
  return rows <= kMaxDoubledRows && params.schedule.cluster_blocks == 1 &&
         !params.layer.batch_invariant;
}

/// Whether a phase's input is stored by sorted row, not by token.
__device__ __forceinline__ bool has_sorted_rows(const Params& params, Phase phase) {
  return phase == Phase::down || params.buffers.x_is_sorted;
}

}  // namespace octomoe::cuda::sm90
