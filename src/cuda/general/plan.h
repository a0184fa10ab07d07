// The general pipeline's sizes and workspace.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "core/layer.h"
#include "core/sorting.h"
#include "cuda/ops/tile_list.h"

namespace octomoe::cuda::general {

inline constexpr int kTileRows = 128;
inline constexpr int kLeastTileRows = 32;
/// The staged GEMM's most rows for quantised weights, whose scales and codes need registers.
inline constexpr int kExpandingTileRows = 96;
inline constexpr int kHalfOutputs = 64;
inline constexpr int kTileOutputs = 2 * kHalfOutputs;

struct Buffers {
  core::Sorting sorting;
  TileList tiles;
  core::Array x;
  core::Array h;
  core::Array partials;

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k);
};

/// Whether all the arithmetic, and all that is stored, is FP32. FP32 weights need that. So does a8,
/// whose codes would otherwise depend on roundings to BF16.
bool is_fp32(const core::Layer& layer);

/// Why the staged GEMM does not take the layer, or null.
const char* staged_obstacle(const core::Layer& layer);

/// The most rows in a tile of the staged GEMM. Fewer leave its ring more stages.
int staged_tile_rows(const core::Layer& layer, int tokens, int top_k);

int max_chunk_tokens(const core::Layer& layer, int top_k);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

}  // namespace octomoe::cuda::general
