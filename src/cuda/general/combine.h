// The last kernel of the general pipeline.
#pragma once

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::general {

/// `partials` has a row for each slot, of BF16 or FP32, padded to a multiple of 128 columns.
void combine(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
             const core::Array& partials);

}  // namespace octomoe::cuda::general
