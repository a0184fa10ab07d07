// The pipeline for mid batches and prefill on Hopper.
#pragma once

#include <cstddef>

#include "core/backend.h"
#include "core/batch.h"
#include "core/layer.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::sm90 {

void run(const Queue& queue, const core::Layer& given, const core::Batch& batch,
         const core::Choice& choice, std::byte* workspace);

}  // namespace octomoe::cuda::sm90
