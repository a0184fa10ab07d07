// The general pipeline's sizes and workspace.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "core/layer.h"
#include "core/sorting.h"

namespace octomoe::cuda::general {

inline constexpr int kTileRows = 128;
inline constexpr int kHalfOutputs = 64;
inline constexpr int kTileOutputs = 2 * kHalfOutputs;

struct Buffers {
  core::Sorting sorting;
  core::Array x;
  core::Array h;
  core::Array partials;

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k);
};

/// Whether all the arithmetic, and all that is stored, is FP32. FP32 weights need that. So does a8,
/// whose codes would otherwise depend on roundings to BF16.
bool is_fp32(const core::Layer& layer);

int max_chunk_tokens(const core::Layer& layer, int top_k);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

}  // namespace octomoe::cuda::general
