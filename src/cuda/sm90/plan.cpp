#include "cuda/sm90/plan.h"

#include <algorithm>

#include "core/backend.h"
#include "cuda/formats/lane_scales.h"
#include "cuda/sm90/stage_layout.h"

namespace octomoe::cuda::sm90 {
namespace {

/// Sums that stay in the FP8 tensor cores lose about 0.1% for each 1,024 columns.
constexpr int kMaxWholeRowCols = 8192;

/// Of one row of activations, padded to whole blocks.
std::int64_t scale_count(Arithmetic arithmetic, int cols) {
  if (arithmetic.scales_whole_rows()) return 1;
  return arithmetic.scales_rows() ? steps(cols) * (kStepCols / arithmetic.step_cols()) : 0;
}

/// Of a step of h, which may be BF16 before it is quantised.
std::int64_t h_step_bytes(Arithmetic arithmetic) {
  return std::int64_t{kStepCols} *
         (arithmetic.scales_whole_rows() ? 2 : arithmetic.activation_bytes());
}

/// Whether powers of two go into the expanded weights: see tiles/four_bit_fp8.cuh.
bool scales_in_table(const core::Matrix& matrix) {
  return core::facts_of(matrix.format).scale_type == DType::e8m0;
}

/// Whether the scales can wait for the sum of a step, or go into the expanded weights exactly.
bool suits_8_bit_products(const core::Matrix& matrix) {
  const core::Scales& scales = matrix.scales;
  const core::FormatFacts facts = core::facts_of(matrix.format);
  const bool per_step = scales.constant_over_cols(kStepCols);
  if (!facts.takes_a8 || matrix.zeros.data != nullptr) return false;
  if (facts.bits == 4)
    return (per_step || scales_in_table(matrix)) && matrix.cols <= kMaxWholeRowCols;
  return per_step && (scales.constant_over_rows(kScaleRows) || has_channel_scales(matrix)) &&
         steps(matrix.cols) <= kMaxItemSteps;
}

const char* expansion_obstacle(const core::Matrix& matrix, Arithmetic arithmetic, int experts) {
  if (!has_lane_scales(matrix))
    return "wgmma needs rows of NVFP4 scales to be whole, aligned pairs";
  if (arithmetic.four_bit() && !matrix.scales.is_per_row()) {
    return "wgmma needs each row of four-bit weights to have scales of its own";
  }
  if (!matrix.scales.constant_over_cols(arithmetic.order().lane_cols)) {
    return "wgmma needs scales that change only at multiples of 16 bytes of a row";
  }
  return matrix.has_near_scales(experts) ? nullptr : "wgmma takes scales that span under 2^31";
}

}  // namespace

core::Matrix with_lead(core::Matrix matrix, int rows, int cols) {
  matrix.rows += rows;
  matrix.cols += cols;
  matrix.scales.first_row -= rows * matrix.scales.row_step;
  matrix.scales.first_col -= cols;
  return matrix;
}

core::Layer as_tiled(const core::Layer& given, Precision precision) {
  core::Layer layer = with_lane_scales(given);
  const int lead = precision == Precision::a8 ? layer.h_lead() : 0;
  layer.gate = with_lead(layer.gate, lead, 0);
  layer.up = with_lead(layer.up, lead, 0);
  layer.down = with_lead(layer.down, 0, lead);
  return layer;
}

bool has_8_bit_products(const core::Layer& given) {
  const core::Layer layer = as_tiled(given, Precision::a8);
  return suits_8_bit_products(layer.gate) && suits_8_bit_products(layer.up) &&
         suits_8_bit_products(layer.down);
}

bool a8_is_faster(const core::Layer& given, std::int64_t slots) {
  // With four-bit weights, a8 adds a launch of the GEMM and two kernels that quantise. On an H200
  // it wins from these rows for each expert.
  const int least_rows = core::facts_of(given.down.format).bits != 4 ? 0
                         : scales_in_table(given.down)               ? 24
                                                                     : 384;
  return slots >= least_rows * given.subset.total && has_8_bit_products(given);
}

bool gathers_scales(const core::Layer& given) {
  const LayerRuns runs = find_runs(with_lane_scales(given));
  return runs[0].gathered || runs[2].gathered;
}

Arithmetic arithmetic_of(const core::Layer& given, Precision precision) {
  const Format weights = given.down.format;
  if (precision == Precision::a8 && has_8_bit_products(given))
    return {weights, core::activation_format(weights)};
  return {weights, weights == Format::fp16 ? Format::fp16 : Format::bf16};
}

const char* obstacle(const core::Layer& given, Precision precision) {
  const core::Layer layer = as_tiled(given, precision);
  const Arithmetic arithmetic = arithmetic_of(given, precision);
  if (!layer.has_only(arithmetic.weights)) return "wgmma needs all the weights in one format";
  if (arithmetic.weights == Format::fp32) return "tensor cores keep too few bits for FP32 weights";
  if (precision == Precision::a8 && !arithmetic.scales_blocks()) {
    if (arithmetic.weights == Format::int8) {
      return "for INT8 with a8, wgmma needs sizes of up to 32768, and scale blocks with edges at "
             "multiples of 64 rows and 128 columns";
    }
    if (given.h_lead() != 0)
      return "with a8 and these scales, wgmma needs a shard to start at a multiple of 128 columns";
  }
  for (const core::Matrix* matrix : {&layer.gate, &layer.up, &layer.down}) {
    if (!matrix->is_aligned(16))
      return "wgmma needs weight rows that start at multiples of 16 bytes";
    const char* reason =
        arithmetic.expands() ? expansion_obstacle(*matrix, arithmetic, layer.experts()) : nullptr;
    if (reason != nullptr) return reason;
    if ((matrix->zeros.data == nullptr) != (layer.down.zeros.data == nullptr)) {
      return "wgmma needs zero points in all the weights or in none";
    }
  }
  if (arithmetic.expands() && !layer.gate.is_scaled_like(layer.up)) {
    return "to expand them, wgmma needs the scales of gate and up to have one type and layout";
  }
  return nullptr;
}

Buffers carve(core::Arena& arena, const core::Layer& layer, Arithmetic arithmetic, int tokens,
              int top_k, const Choices& choices) {
  const std::int64_t slots = std::int64_t{tokens} * top_k;
  const std::int64_t tiles =
      slots / kLeastTileRows + std::min<std::int64_t>(layer.experts(), slots);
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
      .h = {.codes = arena.take<std::uint8_t>(slots * h_steps * h_step_bytes(arithmetic)),
            .stride = h_steps * h_step_bytes(arithmetic),
            .scales = arena.take<float>(slots * scale_count(arithmetic, layer.intermediate())),
            .scale_row_stride = 1,
            .scale_step_stride = slots},
      .partials = arena.take<std::uint16_t>(slots * partial_stride),
      .partial_stride = partial_stride,
      .keep_in_l2 = choices.keep_in_l2,
      .packed = choices.packed};
  if (buffers.x_is_sorted) {
    buffers.x.codes = reinterpret_cast<std::uint8_t*>(buffers.partials);
    buffers.x.stride = partial_stride * std::int64_t{2};
    buffers.x.scale_row_stride = 1;
    buffers.x.scale_step_stride = slots;
  }
  return buffers;
}

int max_chunk_tokens(const core::Layer& given, Precision precision, int top_k) {
  const core::Layer layer = as_tiled(given, precision);
  const Arithmetic arithmetic = arithmetic_of(given, precision);
  const std::int64_t step_bytes = std::int64_t{kStepCols} * arithmetic.activation_bytes();
  const std::int64_t scales =
      scale_count(arithmetic, layer.hidden()) + scale_count(arithmetic, layer.intermediate());
  const std::int64_t slot_bytes = scales * std::int64_t{sizeof(float)} +
                                  steps(layer.intermediate()) * h_step_bytes(arithmetic) +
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

}  // namespace octomoe::cuda::sm90
