// The pipeline for whatever the others refuse: any format, alignment and scale blocks, on any GPU
// from Ampere on.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::general {

/// Whether all the arithmetic, and all that is stored, is FP32. FP32 weights need that. So does a8,
/// whose codes would otherwise depend on roundings to BF16.
bool is_fp32(const core::Layer& layer);

int max_chunk_tokens(const core::Layer& layer, int top_k);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace);

}  // namespace octomoe::cuda::general
