#include "cuda/sm90/pipeline.h"

#include <algorithm>

#include "core/arena.h"
#include "core/backend.h"
#include "cuda/sm90/params.h"
#include "cuda/sm90/tensor_map.h"

namespace octomoe::cuda::sm90 {
namespace {

/// A chunk's rows and partial results take at most this much of the workspace.
constexpr std::int64_t kChunkBytes = std::int64_t{11} << 28U;

/// L2 cannot keep this much, but on an H100 asking it to was faster up to here, and slower beyond.
constexpr std::int64_t kKeptPartialBytes = 500'000'000;

int steps(int cols) { return core::ceil_div(cols, kStepCols); }

/// The items of one row tile.
int gate_up_items(const core::Layer& layer) {
  return core::ceil_div(layer.intermediate(), layer.activation.gated ? kHalfOutputs : kTileOutputs);
}

/// Whether many experts will have more than one row tile. The limit is then no longer memory but
/// the link between L2's two halves, which weights cross twice as often if two blocks each load
/// them.
bool fills_tiles(const core::Layer& layer, std::int64_t slots) {
  return slots >= layer.subset.total * (kTileRows - 16);
}

/// Whether to write a copy of each token for each of its slots, so that TMA can load the rows.
/// On an H100 a gathered wide stage takes a quarter longer, which outweighs the copy when each row
/// is loaded for many items.
bool sorts_x(const core::Layer& layer, std::int64_t slots) {
  return fills_tiles(layer, slots) && gate_up_items(layer) >= 8;
}

Buffers carve(core::Arena& arena, const core::Layer& layer, int tokens, int top_k,
              const Tuning& tuning) {
  const std::int64_t slots = std::int64_t{tokens} * top_k;
  const std::int64_t tiles = slots / kTileRows + std::min<std::int64_t>(layer.experts(), slots);
  const std::int64_t x_steps = steps(layer.hidden());
  const std::int64_t h_steps = steps(layer.intermediate());
  const int partial_stride = core::round_up(layer.hidden(), kTileOutputs);
  const std::int64_t local_slots = slots * layer.experts() / layer.subset.total;
  // Both forms of x have their room, so that a workspace also serves any smaller batch.
  Buffers buffers{.counters = arena.take<Counters>(1),
                  .tiles = arena.take<TileOwner>(tiles),
                  .gate_up_done = arena.take<int>(tiles),
                  .rows = arena.take<SortedRow>(slots),
                  .slot_rows = arena.take<int>(slots),
                  .segment_counts = arena.take<int>(std::int64_t{kMaxSegments} * layer.experts()),
                  .x = {.codes = arena.take<std::uint8_t>(tokens * x_steps * kStepCols),
                        .stride = x_steps * kStepCols,
                        .scales = arena.take<float>(slots * x_steps),
                        .scale_row_stride = x_steps,
                        .scale_step_stride = 1},
                  .x_is_sorted = tuning.sort_x.value_or(sorts_x(layer, slots)),
                  .h = {.codes = arena.take<std::uint8_t>(slots * h_steps * kStepCols),
                        .stride = h_steps * kStepCols,
                        .scales = arena.take<float>(slots * h_steps),
                        .scale_row_stride = 1,
                        .scale_step_stride = slots},
                  .partials = arena.take<std::uint16_t>(slots * partial_stride),
                  .partial_stride = partial_stride,
                  .keep_in_l2 = tuning.keep_in_l2.value_or(local_slots * partial_stride * 2 <=
                                                           kKeptPartialBytes)};
  if (buffers.x_is_sorted) {
    buffers.x.codes = reinterpret_cast<std::uint8_t*>(buffers.partials);
    buffers.x.stride = partial_stride * std::int64_t{2};
    buffers.x.scale_row_stride = 1;
    buffers.x.scale_step_stride = slots;
  }
  return buffers;
}

bool has_channel_scales(const core::Matrix& matrix) {
  return matrix.scales.block_cols == core::kWholeAxis &&
         !matrix.scales.constant_over_rows(kScaleRows);
}

bool has_output_terms(const core::Matrix& matrix) {
  return has_channel_scales(matrix) || matrix.bias;
}

Operand make_operand(const core::Matrix& matrix, int experts, bool stream) {
  return {weight_map(matrix, experts, stream), matrix, steps(matrix.cols),
          has_channel_scales(matrix), has_output_terms(matrix)};
}

Schedule make_schedule(const core::Layer& layer, bool pair_blocks) {
  const int down_tiles = core::ceil_div(layer.hidden(), kTileOutputs);
  const int span =
      std::min(core::ceil_div(kMinItemSteps, steps(layer.intermediate())),
               has_output_terms(layer.down) ? std::min(kMaxTermTiles, down_tiles) : down_tiles);
  return {.gate_up_items = gate_up_items(layer),
          .down_items = core::ceil_div(down_tiles, span),
          .down_span = span,
          .cluster_blocks = pair_blocks ? 2 : 1};
}

/// Whether the caller's x is already what the GEMM reads.
bool is_ready(const core::Rows& x, int hidden) {
  return x.values.dtype == DType::fp8 && x.values.is_aligned(16) && hidden % kStepCols == 0 &&
         x.scales.dtype == DType::fp32 && (x.values.row_stride | x.scales.col_stride) >> 31 == 0;
}

}  // namespace

const char* obstacle(const core::Layer& layer) {
  for (const core::Matrix* matrix : {&layer.gate, &layer.up, &layer.down}) {
    if (!matrix->is_aligned(16))
      return "wgmma needs weight rows that start at multiples of 16 bytes";
    if (!matrix->scales.constant_over_cols(kStepCols) ||
        !(matrix->scales.constant_over_rows(kScaleRows) || has_channel_scales(*matrix))) {
      return "wgmma needs scale blocks with edges at multiples of 64 rows and 128 columns";
    }
    if (steps(matrix->cols) > kMaxItemSteps) return "wgmma takes sizes of up to 32768";
  }
  return nullptr;
}

int max_chunk_tokens(const core::Layer& layer, int top_k) {
  constexpr std::int64_t kScaleBytes = sizeof(float);
  const std::int64_t slot_bytes = steps(layer.hidden()) * kScaleBytes +
                                  steps(layer.intermediate()) * (kStepCols + kScaleBytes) +
                                  core::round_up(layer.hidden(), kTileOutputs) * std::int64_t{2};
  const std::int64_t token_bytes = core::round_up(layer.hidden(), kStepCols) + top_k * slot_bytes;
  return std::min(static_cast<int>(kChunkBytes / token_bytes), core::kMaxChunkSlots / top_k);
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  carve(arena, layer, tokens, top_k, {});
  return arena.used_bytes();
}

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         const Tuning& tuning, std::byte* workspace) {
  core::Arena arena(workspace);
  const Buffers buffers = carve(arena, layer, batch.tokens, batch.top_k, tuning);
  const bool pair_blocks =
      queue.sms() > 1 && tuning.pair_blocks.value_or(fills_tiles(layer, batch.slots()));
  const auto operand = [&](const core::Matrix& matrix) {
    return make_operand(matrix, layer.experts(), !pair_blocks);
  };
  GemmParams params{{layer, batch, buffers},
                    make_schedule(layer, pair_blocks),
                    {operand(layer.gate), operand(layer.up), operand(layer.down)},
                    buffers.x_is_sorted ? row_map(buffers.x, batch.slots()) : CUtensorMap{},
                    row_map(buffers.h, batch.slots())};
  const core::Rows& x = batch.x;
  const bool ready = !buffers.x_is_sorted && is_ready(x, layer.hidden());
  if (ready) {
    params.buffers.x = {static_cast<std::uint8_t*>(x.values.data), x.values.row_stride,
                        static_cast<float*>(x.scales.data), x.scales.row_stride,
                        x.scales.col_stride};
  }
  prepare(queue, params, !ready);
  gemm(queue, params);
  combine(queue, params);
}

}  // namespace octomoe::cuda::sm90
