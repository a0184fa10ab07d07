// The pipeline for small batches, with 16-bit activations.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::stream {

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace);

}  // namespace octomoe::cuda::stream
