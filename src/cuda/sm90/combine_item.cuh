// Combining inside the GEMM kernel. An item is some rows of the output, across one band.
//
// A unit is one output tile of one row, and a piece is one slot's partial results for it. Pieces
// come through the ring of stages, like weights, so their latency hides behind the item before.
// Each loader thread finds one piece of a stage, and each math warp adds up whole units. A skipped
// slot's piece and weight are zero.
#pragma once

#include <type_traits>

#include "cuda/sm90/shared.cuh"
#include "cuda/sorted/combine.cuh"

namespace octomoe::cuda::sm90 {

static_assert(kStagePieces == kLoaderThreads && kStagePieces * kPieceBytes <= Stage::kPanel);
static_assert(kTileOutputs == kWarpOctetCols);

/// The scheduler warp lists the item's slots.
__device__ __forceinline__ void describe_combine(const GemmParams& params, Item& item) {
  const core::Batch& batch = params.batch;
  const int first = item.first_row * params.units.terms;
  const int count = item.rows * params.units.terms;
  const int live = batch.live() * batch.top_k - first;
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int base = lane_index(); base < count; base += kInFlight * kWarp) {
    Term terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = first + min(base + i * kWarp, count - 1);
      terms[i] = {params.buffers.slot_rows[slot], params.buffers.slot_weights[slot]};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = base + i * kWarp;
      if (index < count)
        item.terms()[index] = index < live && terms[i].row >= 0 ? terms[i] : Term{-1, 0};
    }
  }
}

/// `half` is which of the loader warps this is.
__device__ __forceinline__ void load_pieces(const GemmParams& params, auto& shared,
                                            const Item& item, int half, Ring<kStages>& stages) {
  const Units& units = params.units;
  const int thread = half * kWarp + lane_index();
  const int own_unit = units.terms.quotient(thread);
  const int end = own_unit < units.per_stage ? item.rows * units.per_row : 0;
  const int row_pieces = params.buffers.partial_stride / kTileOutputs;
  const int first_piece = item.first_output / kTileOutputs;
  const auto* source = reinterpret_cast<const uint4*>(params.buffers.partials) + lane_index();
#pragma unroll 1
  for (int step = 0; step < units.steps; ++step, stages.advance()) {
    const int unit = step * units.per_stage + own_unit;
    int piece = -1;
    if (unit < end) {
      const int term = units.per_row.quotient(unit) * units.terms + units.terms.remainder(thread);
      const int row = item.terms()[term].row;
      if (row >= 0) piece = row * row_pieces + first_piece + units.per_row.remainder(unit);
    }
    if (step == max(units.steps - 2 * kLookaheadSteps, 0) && elect_one())
      shared.item_wanted.arrive();
    RingSlot& slot = shared.slots[stages.index()];
    slot.acquire<Proxy::generic>(stages.filled());
    const std::uint32_t target = shared.stage(params, stages.index()).address() +
                                 half * kWarp * kPieceBytes + lane_index() * sizeof(uint4);
#pragma unroll 16
    for (int i = 0; i < kWarp; ++i) {
      const int from = __shfl_sync(kAllLanes, piece, i);
      cp_async_16_zfill(target + i * kPieceBytes, source + std::int64_t{from} * kWarp, from >= 0);
    }
    if (elect_one()) slot.commit();
    slot.commit_cp_async();
  }
}

/// One math warp adds up one unit, whose first piece is at `pieces`.
template <Format kFormat>
__device__ __forceinline__ void combine_unit(const GemmParams& params, const Item& item, int unit,
                                             const uint4* pieces, int live_rows) {
  const Units& units = params.units;
  const int row = units.per_row.quotient(unit);
  const int col = item.first_output + units.per_row.remainder(unit) * kTileOutputs;
  const Term* terms = item.terms() + row * units.terms;
  if (params.batch.leaves_skipped && terms[0].row < 0) return;
  Octet sums[1] = {};
  // Two warps share each scheduler, so only long runs of loads hide their latency.
  int k = 0;
  const auto add_runs = [&]<int kRun>(std::integral_constant<int, kRun>) {
#pragma unroll 1
    for (; k + kRun <= units.terms; k += kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        add_term<kFormat>(sums[0], terms[k + i].weight, pieces[(k + i) * kWarp + lane_index()]);
      }
    }
  };
  add_runs(std::integral_constant<int, 8>{});
  add_runs(std::integral_constant<int, 2>{});
  add_runs(std::integral_constant<int, 1>{});
  store_outputs(params, item.first_row + row, col + lane_index() * 8,
                item.first_row + row < live_rows, sums);
  if (!params.buffers.keep_in_l2) return;
  constexpr int kLineCols = kLineBytes / sizeof(std::uint16_t);
  static_assert(kTileOutputs == 4 * kLineCols);
#pragma unroll 1
  for (int k = quad_index(); k < units.terms; k += 8) {
    if (terms[k].row < 0) continue;
    discard_line(params.buffers.partials + col + lane_in_quad() * kLineCols +
                 std::int64_t{terms[k].row} * params.buffers.partial_stride);
  }
}

template <Format kFormat>
__device__ __forceinline__ void combine_item(const GemmParams& params, auto& shared,
                                             const Item& item, int warp, Ring<kStages>& stages) {
  const Units& units = params.units;
  const int live_rows = params.batch.live();  // It matters only to `add`, whose rows are tokens.
  const int end = uniform(item.rows) * units.per_row;
#pragma unroll 1
  for (int step = 0; step < units.steps; ++step, stages.advance()) {
    RingSlot& slot = shared.slots[stages.index()];
    slot.wait<Proxy::generic>(stages.filled());
    const auto* pieces = reinterpret_cast<const uint4*>(shared.stage(params, stages.index()).bytes);
#pragma unroll 1
    for (int i = warp; i < min(units.per_stage, end - step * units.per_stage); i += kMathWarps) {
      combine_unit<kFormat>(params, item, step * units.per_stage + i,
                            pieces + i * units.terms * kWarp, live_rows);
    }
    slot.release();
  }
}

}  // namespace octomoe::cuda::sm90
