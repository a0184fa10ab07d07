// The pipeline for mid batches and prefill on Hopper.
#pragma once

#include <cstddef>

#include "core/backend.h"
#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::sm90 {

/// Why this pipeline cannot take the layer, or null if it can.
const char* obstacle(const core::Layer& given, Precision precision);

int max_chunk_tokens(const core::Layer& given, Precision precision, int top_k);

std::size_t workspace_bytes(const core::Layer& layer, Precision precision, int tokens, int top_k);

void run(const Queue& queue, const core::Layer& given, const core::Batch& batch,
         const core::Choice& choice, std::byte* workspace);

}  // namespace octomoe::cuda::sm90
