// The pipeline for whatever the others refuse: any format, alignment and scale blocks, on any GPU
// from Ampere on.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::general {

/// With the plain GEMM of gemm.cuh.
void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace);

/// With staged/gemm.cuh, for a layer that has no staged_obstacle().
void run_staged(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                std::byte* workspace);

}  // namespace octomoe::cuda::general
