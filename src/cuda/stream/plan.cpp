#include "cuda/stream/plan.h"

#include "cuda/formats/lane_scales.h"

namespace octomoe::cuda::stream {
namespace {

bool takes_matrix(const core::Matrix& given, int experts) {
  const core::Matrix matrix = with_lane_scales(given);
  const int bits = core::facts_of(matrix.format).bits;
  const core::Scales& scales = matrix.scales;
  const bool per_step = bits != 4 && scales.constant_over_cols(kStepCols);
  const bool per_lane =
      scales.constant_over_cols(kStepCols / 4) &&
      (scales.is_per_row() || (bits != 4 && scales.constant_over_rows(kSetOutputs)));
  return bits < 32 && has_lane_scales(matrix) && matrix.is_aligned(16) &&
         matrix.cols * bits % 128 == 0 && matrix.rows % kSetOutputs == 0 &&
         matrix.row_stride_bytes >> 31 == 0 && matrix.has_near_scales(experts) &&
         (per_step || per_lane);
}

}  // namespace

Buffers::Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k)
    : x_stride(core::round_up(layer.hidden(), kStepCols)),
      h_stride(core::round_up(layer.intermediate(), kStepCols)),
      x(arena.take<std::uint16_t>(std::int64_t{tokens} * x_stride)),
      h(arena.take<std::uint16_t>(std::int64_t{tokens} * top_k * h_stride)),
      h_type(layer.has_only(Format::fp16) ? RowType::quartets : RowType::bf16),
      cues(arena.take<Cue>(kMaxBlocks)) {}

bool takes(const core::Layer& layer) {
  return layer.gate.is_scaled_like(layer.up) && takes_matrix(layer.gate, layer.experts()) &&
         takes_matrix(layer.up, layer.experts()) && takes_matrix(layer.down, layer.experts());
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

}  // namespace octomoe::cuda::stream
