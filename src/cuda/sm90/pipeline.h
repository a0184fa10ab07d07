// The pipeline for mid batches and prefill on Hopper, with FP8 activations.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"
#include "octomoe/tuning.h"

namespace octomoe::cuda::sm90 {

/// Why this pipeline cannot take the layer, or null if it can.
const char* obstacle(const core::Layer& layer);

int max_chunk_tokens(const core::Layer& layer, int top_k);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         const Tuning& tuning, std::byte* workspace);

}  // namespace octomoe::cuda::sm90
