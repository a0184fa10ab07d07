// The small kernels that stand outside the expert pipelines.
#pragma once

#include <cstddef>

#include "core/layer.h"
#include "core/quantization.h"
#include "core/routing.h"
#include "cuda/runtime.h"

namespace octomoe::cuda {

void route(const Queue& queue, const core::Routing& routing);
void quantize(const Queue& queue, const core::Quantization& job);
void dequantize(const Queue& queue, const core::Matrix& matrix, int experts, float* out);
void read_probe(const Queue& queue, const std::byte* data, std::size_t bytes);

}  // namespace octomoe::cuda
