#include "cuda/sm90/pipeline.h"

#include <algorithm>

#include "core/arena.h"
#include "core/backend.h"
#include "cuda/sm90/params.h"
#include "cuda/sm90/schedule.h"
#include "cuda/sm90/tensor_map.h"

namespace octomoe::cuda::sm90 {
namespace {

/// A chunk's rows and partial results take at most this much of the workspace.
constexpr std::int64_t kChunkBytes = std::int64_t{11} << 28U;

Buffers carve(core::Arena& arena, const core::Layer& layer, int tokens, int top_k,
              const Choices& choices) {
  const std::int64_t slots = std::int64_t{tokens} * top_k;
  const std::int64_t tiles = slots / kTileRows + std::min<std::int64_t>(layer.experts(), slots);
  const std::int64_t x_steps = steps(layer.hidden());
  const std::int64_t h_steps = steps(layer.intermediate());
  const int partial_stride = core::round_up(layer.hidden(), kTileOutputs);
  // Both forms of x have their room, so that a workspace also serves any smaller batch.
  Buffers buffers{.counters = arena.take<Counters>(1),
                  .tiles = arena.take<TileOwner>(tiles),
                  .gate_up_done = arena.take<int>(tiles),
                  .rows = arena.take<SortedRow>(slots),
                  .slot_rows = arena.take<int>(slots),
                  .slot_weights = arena.take<float>(slots),
                  .segment_counts = arena.take<int>(std::int64_t{kMaxSegments} * layer.experts()),
                  .x = {.codes = arena.take<std::uint8_t>(tokens * x_steps * kStepCols),
                        .stride = x_steps * kStepCols,
                        .scales = arena.take<float>(slots * x_steps),
                        .scale_row_stride = x_steps,
                        .scale_step_stride = 1},
                  .x_is_sorted = choices.sort_x,
                  .h = {.codes = arena.take<std::uint8_t>(slots * h_steps * kStepCols),
                        .stride = h_steps * kStepCols,
                        .scales = arena.take<float>(slots * h_steps),
                        .scale_row_stride = 1,
                        .scale_step_stride = slots},
                  .partials = arena.take<std::uint16_t>(slots * partial_stride),
                  .partial_stride = partial_stride,
                  .keep_in_l2 = choices.keep_in_l2};
  if (buffers.x_is_sorted) {
    buffers.x.codes = reinterpret_cast<std::uint8_t*>(buffers.partials);
    buffers.x.stride = partial_stride * std::int64_t{2};
    buffers.x.scale_row_stride = 1;
    buffers.x.scale_step_stride = slots;
  }
  return buffers;
}

Operand make_operand(const core::Matrix& matrix, int experts, bool stream) {
  return {weight_map(matrix, experts, stream), matrix, steps(matrix.cols),
          has_channel_scales(matrix), has_output_terms(matrix)};
}

Units make_units(const Schedule& schedule, int terms) {
  const int per_stage = kStagePieces / terms;
  return {terms, schedule.band_tiles(), per_stage,
          core::ceil_div(schedule.combine_rows * schedule.band_tiles(), per_stage)};
}

/// Whether the caller's x is already what the GEMM reads.
bool is_ready(const core::Rows& x, int hidden) {
  return x.values.dtype == DType::fp8 && x.values.is_aligned(16) && hidden % kStepCols == 0 &&
         x.scales.dtype == DType::fp32 && (x.values.row_stride | x.scales.col_stride) >> 31 == 0;
}

}  // namespace

const char* obstacle(const core::Layer& layer) {
  if (!layer.has_only(Format::fp8)) return "wgmma takes only fp8 weights";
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
  const Choices choices = choose(layer, batch.slots(), tuning);
  const Buffers buffers = carve(arena, layer, batch.tokens, batch.top_k, choices);
  const int terms = batch.slots() / batch.out_rows();
  const Schedule schedule = make_schedule(layer, batch.slots(), terms, choices);
  const auto operand = [&](const core::Matrix& matrix) {
    return make_operand(matrix, layer.experts(), !choices.pair_blocks);
  };
  GemmParams params{{layer, batch, buffers},
                    schedule,
                    make_units(schedule, terms),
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
  combine(queue, params, (schedule.bands - 1) * schedule.band_tiles() * kTileOutputs);
}

}  // namespace octomoe::cuda::sm90
