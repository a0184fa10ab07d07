#include "cuda/general/plan.h"

#include <algorithm>

#include "core/backend.h"
#include "cuda/formats/lane_scales.h"

namespace octomoe::cuda::general {
namespace {

DType element_type(const core::Layer& layer) {
  return is_fp32(layer) || layer.has_only(Format::fp16) ? DType::fp32 : DType::bf16;
}

std::int64_t padded(int cols) { return core::round_up(cols, kTileOutputs); }

const char* matrix_obstacle(const core::Matrix& given, int experts) {
  const core::Matrix matrix = with_lane_scales(given);
  const int bits = core::facts_of(matrix.format).bits;
  if (matrix.format == Format::fp16) return "sm80_mma takes no FP16 weights";
  if (!has_lane_words(matrix) || matrix.row_stride_bytes >> 31 != 0)
    return "sm80_mma needs weight rows that are whole, aligned words of 16 bytes";
  if (!has_lane_scales(matrix))
    return "sm80_mma needs rows of NVFP4 scales to be whole, aligned pairs";
  if (bits == 4 && !matrix.scales.is_per_row())
    return "sm80_mma needs each row of four-bit weights to have scales of its own";
  if (!matrix.scales.constant_over_cols(128 / bits))
    return "sm80_mma needs scales that change only at multiples of 16 bytes of a row";
  return matrix.has_near_scales(experts) ? nullptr : "sm80_mma takes scales that span under 2^31";
}

}  // namespace

Buffers::Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k) {
  const int slots = tokens * top_k;
  const int experts = layer.experts();
  sorting.subset = layer.subset;
  sorting.align = kTileRows;
  // Enough for any smaller alignment too, which Sorting::length for this one is not.
  sorting.order = arena.take<int>(slots + std::min(slots, experts) * (kTileRows - 1));
  sorting.starts = arena.take<int>(experts);
  sorting.counts = arena.take<int>(experts);
  sorting.segment_counts = arena.take<int>(std::int64_t{core::kMaxSortSegments} * experts);
  tiles = {arena.take<SortedTile>(slots / kLeastTileRows + experts), arena.take<int>(1)};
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

const char* staged_obstacle(const core::Layer& layer) {
  if (is_fp32(layer)) return "only Hopper has a faster kernel for a8, and no GPU for FP32 weights";
  for (const core::Matrix* matrix : {&layer.gate, &layer.up, &layer.down}) {
    if (const char* obstacle = matrix_obstacle(*matrix, layer.experts())) return obstacle;
  }
  return layer.gate.is_scaled_like(layer.up) ? nullptr
                                             : "sm80_mma needs gate and up to be stored alike";
}

int staged_tile_rows(const core::Layer& layer, int tokens, int top_k) {
  const int most = layer.has_only(Format::bf16) ? kTileRows : kExpandingTileRows;
  // An expert's weights are read again for each tile, so there is room for thrice the mean.
  const auto mean = core::ceil_div<std::int64_t>(std::int64_t{tokens} * top_k, layer.subset.total);
  const auto rows = static_cast<int>(std::min<std::int64_t>(3 * mean, tokens));
  return std::clamp(core::round_up(rows, kLeastTileRows), kLeastTileRows, most);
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
