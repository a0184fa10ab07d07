#include "cuda/sm90/pipeline.h"

#include <algorithm>

#include "core/arena.h"
#include "cuda/sm90/params.h"
#include "cuda/sm90/scale_runs.h"
#include "cuda/sm90/schedule.h"
#include "cuda/sm90/tensor_map.h"

namespace octomoe::cuda::sm90 {
namespace {

Arithmetic arithmetic_of(const core::Layer& layer, Precision precision) {
  return {layer.down.format, precision == Precision::a8};
}

/// Only the result's sizes, and the edges of its scale blocks, mean anything.
core::Matrix with_lead(core::Matrix matrix, int rows, int cols) {
  matrix.rows += rows;
  matrix.cols += cols;
  matrix.scales.first_row -= rows * matrix.scales.row_step;
  matrix.scales.first_col -= cols;
  return matrix;
}

/// The layer as the kernels tile it: see Operand::lead_rows.
core::Layer as_tiled(core::Layer layer, Precision precision) {
  const int lead = precision == Precision::a8 ? layer.h_lead() : 0;
  layer.gate = with_lead(layer.gate, lead, 0);
  layer.up = with_lead(layer.up, lead, 0);
  layer.down = with_lead(layer.down, 0, lead);
  return layer;
}

/// Of one row of activations, padded to whole blocks.
std::int64_t scale_count(Arithmetic arithmetic, int cols) {
  return arithmetic.scales_rows() ? steps(cols) * (kStepCols / arithmetic.step_cols()) : 0;
}

Buffers carve(core::Arena& arena, const core::Layer& layer, Arithmetic arithmetic, int tokens,
              int top_k, const Choices& choices) {
  const std::int64_t slots = std::int64_t{tokens} * top_k;
  const std::int64_t tiles = slots / kTileRows + std::min<std::int64_t>(layer.experts(), slots);
  const std::int64_t x_steps = steps(layer.hidden());
  const std::int64_t h_steps = steps(layer.intermediate());
  const int step_bytes = kStepCols * arithmetic.activation_bytes();
  const std::int64_t x_scales = scale_count(arithmetic, layer.hidden());
  const int partial_stride = core::round_up(layer.hidden(), kTileOutputs);
  // Both forms of x have their room, so that a workspace also serves any smaller batch.
  Buffers buffers{
      .counters = arena.take<Counters>(1),
      .tiles = arena.take<TileOwner>(tiles),
      .gate_up_done = arena.take<int>(tiles),
      .rows = arena.take<SortedRow>(slots),
      .slot_rows = arena.take<int>(slots),
      .slot_weights = arena.take<float>(slots),
      .segment_counts = arena.take<int>(std::int64_t{core::kMaxSortSegments} * layer.experts()),
      .x = {.codes = arena.take<std::uint8_t>(tokens * x_steps * step_bytes),
            .stride = x_steps * step_bytes,
            .scales = arena.take<float>(slots * x_scales),
            .scale_row_stride = x_scales,
            .scale_step_stride = 1},
      .x_is_sorted = choices.sort_x,
      .h = {.codes = arena.take<std::uint8_t>(slots * h_steps * step_bytes),
            .stride = h_steps * step_bytes,
            .scales = arena.take<float>(slots * scale_count(arithmetic, layer.intermediate())),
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

Operand make_operand(const core::Matrix& matrix, Arithmetic arithmetic, int experts, bool stream,
                     int lead_rows, int lead_cols) {
  const bool channel_scales =
      arithmetic.a8 && has_channel_scales(with_lead(matrix, lead_rows, lead_cols));
  // Four-bit weights are used too slowly for more than the present line to stay in L2.
  const bool slow = arithmetic.weight_bits() == 4;
  return {
      weight_map(matrix, arithmetic.weight_bytes(), experts, stream && !slow),
      arithmetic.doubles_steps() ? weight_map(matrix, kPanelBytes, experts, false) : CUtensorMap{},
      matrix,
      {},
      core::ceil_div(matrix.cols + lead_cols, arithmetic.step_cols()),
      lead_rows,
      lead_cols,
      channel_scales,
      channel_scales || matrix.bias,
      !slow || matrix.is_aligned(kPanelBytes)};
}

Units make_units(const Schedule& schedule, int terms) {
  const int per_stage = kStagePieces / terms;
  return {terms, schedule.band_tiles(), per_stage,
          core::ceil_div(schedule.combine_rows * schedule.band_tiles(), per_stage)};
}

/// Whether the caller's x is already what the GEMM reads.
bool is_ready(const core::Rows& x, Arithmetic arithmetic, int hidden) {
  const DType dtype = x.values.dtype;
  const bool same_type = arithmetic.a8 ? arithmetic.format == Format::fp8 && dtype == DType::fp8 &&
                                             x.scales.dtype == DType::fp32
                                       : arithmetic.format == Format::bf16 && dtype == DType::bf16;
  return same_type && x.values.is_aligned(16) && hidden % arithmetic.step_cols() == 0 &&
         x.slab_rows == 0 && (x.values.row_stride | x.scales.col_stride) >> 31 == 0;
}

const char* a8_obstacle(const core::Matrix& matrix) {
  if (matrix.format != Format::fp8 && matrix.format != Format::int8) {
    return "a8 needs FP8 or INT8 weights";
  }
  if (!matrix.scales.constant_over_cols(kStepCols) ||
      !(matrix.scales.constant_over_rows(kScaleRows) || has_channel_scales(matrix))) {
    return "with a8, wgmma needs scale blocks with edges at multiples of 64 rows and 128 columns";
  }
  return steps(matrix.cols) > kMaxItemSteps ? "with a8, wgmma takes sizes of up to 32768" : nullptr;
}

const char* a16_obstacle(const core::Matrix& matrix, Arithmetic arithmetic, int experts) {
  if (arithmetic.weight_bits() == 4 && !matrix.scales.is_per_row()) {
    return "wgmma needs each row of four-bit weights to have scales of its own";
  }
  if (!matrix.scales.constant_over_cols(arithmetic.order().lane_cols)) {
    return "wgmma needs scales that change only at multiples of 16 bytes of a row";
  }
  return matrix.has_near_scales(experts) ? nullptr : "wgmma takes scales that span under 2^31";
}

}  // namespace

const char* obstacle(const core::Layer& given, Precision precision) {
  const core::Layer layer = as_tiled(given, precision);
  const Arithmetic arithmetic = arithmetic_of(layer, precision);
  if (!layer.has_only(arithmetic.format)) return "wgmma needs all the weights in one format";
  if (arithmetic.format == Format::fp32) return "tensor cores keep too few bits for FP32 weights";
  for (const core::Matrix* matrix : {&layer.gate, &layer.up, &layer.down}) {
    if (!matrix->is_aligned(16))
      return "wgmma needs weight rows that start at multiples of 16 bytes";
    const char* reason =
        arithmetic.a8 ? a8_obstacle(*matrix) : a16_obstacle(*matrix, arithmetic, layer.experts());
    if (reason != nullptr) return reason;
    if ((matrix->zeros.data == nullptr) != (layer.down.zeros.data == nullptr)) {
      return "wgmma needs zero points in all the weights or in none";
    }
  }
  if (!arithmetic.a8 && !layer.gate.is_scaled_like(layer.up)) {
    return "with a16, wgmma needs the scales of gate and up to have one type and layout";
  }
  return nullptr;
}

int max_chunk_tokens(const core::Layer& given, Precision precision, int top_k) {
  const core::Layer layer = as_tiled(given, precision);
  const Arithmetic arithmetic = arithmetic_of(layer, precision);
  const std::int64_t step_bytes = std::int64_t{kStepCols} * arithmetic.activation_bytes();
  const std::int64_t scales =
      scale_count(arithmetic, layer.hidden()) + scale_count(arithmetic, layer.intermediate());
  const std::int64_t slot_bytes = scales * std::int64_t{sizeof(float)} +
                                  steps(layer.intermediate()) * step_bytes +
                                  core::round_up(layer.hidden(), kTileOutputs) * std::int64_t{2};
  const std::int64_t token_bytes = steps(layer.hidden()) * step_bytes + top_k * slot_bytes;
  return std::min(static_cast<int>(core::kMaxChunkBytes / token_bytes),
                  core::kMaxChunkSlots / top_k);
}

std::size_t workspace_bytes(const core::Layer& layer, Precision precision, int tokens, int top_k) {
  core::Arena arena;
  carve(arena, as_tiled(layer, precision), arithmetic_of(layer, precision), tokens, top_k, {});
  return arena.used_bytes();
}

void run(const Queue& queue, const core::Layer& given, const core::Batch& batch,
         const core::Choice& choice, std::byte* workspace) {
  const core::Layer layer = as_tiled(given, choice.precision);
  core::Arena arena(workspace);
  const Arithmetic arithmetic = arithmetic_of(layer, choice.precision);
  const Choices choices = choose(layer, batch.slots(), choice.tuning);
  const Buffers buffers = carve(arena, layer, arithmetic, batch.tokens, batch.top_k, choices);
  const int terms = batch.slots() / batch.out_rows();
  const Schedule schedule = make_schedule(layer, batch.slots(), terms, choices);
  const int lead = layer.intermediate() - given.intermediate();
  const auto operand = [&](const core::Matrix& matrix, int lead_rows, int lead_cols) {
    return make_operand(matrix, arithmetic, layer.experts(), !choices.pair_blocks, lead_rows,
                        lead_cols);
  };
  GemmParams params{
      {layer, batch, buffers, arithmetic},
      schedule,
      make_units(schedule, terms),
      {operand(given.gate, lead, 0), operand(given.up, lead, 0), operand(given.down, 0, lead)},
      buffers.x_is_sorted ? row_map(buffers.x, batch.slots()) : CUtensorMap{},
      row_map(buffers.h, batch.slots()),
      false};
  params.stages_scales =
      arithmetic.doubles_steps() && find_scale_runs(params.operands, layer.experts());
  const core::Rows& x = batch.x;
  const bool ready = !buffers.x_is_sorted && is_ready(x, arithmetic, layer.hidden());
  if (ready) {
    params.buffers.x = {static_cast<std::uint8_t*>(x.values.data),
                        x.values.row_stride * arithmetic.activation_bytes(),
                        static_cast<float*>(x.scales.data), x.scales.row_stride,
                        x.scales.col_stride};
  }
  prepare(queue, params, !ready);
  if (arithmetic.scales_rows()) {
    gemm_scaled(queue, params);
  } else if (arithmetic.weight_bits() == 4) {
    gemm_four_bit(queue, params);
  } else {
    gemm_bf16(queue, params);
  }
  combine(queue, params, (schedule.bands - 1) * schedule.band_tiles() * kTileOutputs);
}

}  // namespace octomoe::cuda::sm90
