#include "cuda/stream/plan.h"

#include "cuda/formats/lane_scales.h"
#include "cuda/ops/route.h"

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
  return bits < 32 && has_lane_scales(matrix) && has_lane_words(matrix) &&
         matrix.rows % kSetOutputs == 0 && matrix.row_stride_bytes >> 31 == 0 &&
         matrix.has_near_scales(experts) && (per_step || per_lane);
}

/// See ops/dense.cuh.
bool is_dense(const core::Matrix& given) {
  const core::Matrix matrix = with_lane_scales(given);
  const int bits = core::facts_of(matrix.format).bits;
  return (bits < 16 || matrix.format == Format::bf16) && has_lane_scales(matrix) &&
         has_lane_words(matrix) && matrix.zeros.data == nullptr &&
         matrix.scales.constant_over_cols(bits == 8 ? 64 : 32) &&
         (bits != 4 || matrix.scales.is_per_row());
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

bool takes_routing(const core::Layer& layer, const core::Routing& routing) {
  constexpr int kLanes = 32;
  const bool even_groups = routing.groups <= kLanes && routing.experts % (4 * routing.groups) == 0;
  // FP16's kernel has no registers for it.
  return layer.gate.format != Format::fp16 && routing.tokens <= core::kMaxBlockTokens &&
         routing.experts <= kMaxRoutedExperts && routing.top_k <= kLanes &&
         (routing.top_groups == routing.groups || even_groups) &&
         (routing.score != Score::softmax || ranks_logits(routing)) &&
         routing.logits.dtype != DType::fp64 && routing.bias.dtype != DType::fp64;
}

bool matches_wgmma(const core::Layer& layer) {
  const auto matches = [](const core::Matrix& matrix) {
    return core::facts_of(matrix.format).bits == 8 ? matrix.scales.constant_over_cols(kStepCols)
                                                   : matrix.format != Format::fp16;
  };
  return matches(layer.gate) && matches(layer.up) && matches(layer.down);
}

bool takes_shared(const core::Layer& layer, const core::Layer& shared) {
  // Each down kernel is built for two formats beside its own.
  const Format down = shared.down.format;
  return (down == Format::bf16 || down == Format::fp8 || down == layer.down.format) &&
         shared.gate.format == shared.up.format && shared.precision != Precision::a8 &&
         !layer.batch_invariant && !shared.batch_invariant && layer.max_sms == 0 &&
         shared.max_sms == 0 && is_dense(shared.gate) && is_dense(shared.up) &&
         is_dense(shared.down);
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

}  // namespace octomoe::cuda::stream
