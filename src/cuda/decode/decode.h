// The pipeline for small batches, with 16-bit activations. It takes any shape and alignment.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::decode {

/// Each block groups a chunk's slots by itself, in shared memory.
inline constexpr int kMaxSlots = 512;

/// Up to this many slots, the order of a token's sums depends on the layer alone.
inline constexpr int kMaxInvariantSlots = 128;

/// Whether every matrix is FP8 that can be read in 16-byte words with one scale for each 128
/// columns. A matrix that cannot is read byte by byte, which is many times slower.
bool is_vectorized(const core::Layer& layer);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace);

}  // namespace octomoe::cuda::decode
