#include "cuda/general/plan.h"

#include <algorithm>

#include "core/backend.h"

namespace octomoe::cuda::general {
namespace {

DType element_type(const core::Layer& layer) {
  return is_fp32(layer) || layer.has_only(Format::fp16) ? DType::fp32 : DType::bf16;
}

std::int64_t padded(int cols) { return core::round_up(cols, kTileOutputs); }

}  // namespace

Buffers::Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k) {
  const int slots = tokens * top_k;
  const int experts = layer.experts();
  sorting.subset = layer.subset;
  sorting.align = kTileRows;
  sorting.order = arena.take<int>(core::Sorting::length(slots, experts, kTileRows));
  sorting.starts = arena.take<int>(experts);
  sorting.counts = arena.take<int>(experts);
  sorting.segment_counts = arena.take<int>(std::int64_t{core::kMaxSortSegments} * experts);
  const auto take = [&, dtype = element_type(layer)](int rows, int cols) {
    return core::Array{arena.take<std::byte>(rows * padded(cols) * core::size_bytes(dtype)),
                       padded(cols), 1, dtype};
  };
  x = take(tokens, layer.hidden());
  h = take(slots, layer.intermediate());
  partials = take(slots, layer.hidden());
}

bool is_fp32(const core::Layer& layer) {
  return layer.gate.format == Format::fp32 || layer.up.format == Format::fp32 ||
         layer.down.format == Format::fp32 || layer.precision == Precision::a8;
}

int max_chunk_tokens(const core::Layer& layer, int top_k) {
  const std::int64_t elements =
      (top_k + 1) * padded(layer.hidden()) + top_k * padded(layer.intermediate());
  return static_cast<int>(std::min<std::int64_t>(
      core::kMaxChunkBytes / elements / core::size_bytes(element_type(layer)),
      core::kMaxChunkSlots / top_k));
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

}  // namespace octomoe::cuda::general
