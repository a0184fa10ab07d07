// The pipeline for small batches, with 16-bit activations.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::stream {

/// Each block groups a chunk's slots by itself, in shared memory.
inline constexpr int kMaxSlots = 512;

/// Whether the weights are aligned 16-byte words in whole sets of rows, with scales that a stage
/// has room for.
bool takes(const core::Layer& layer);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace);

}  // namespace octomoe::cuda::stream
