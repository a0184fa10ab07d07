// What the CPU back end does, each in one OpenMP region of `threads` threads.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/layer.h"
#include "core/quantization.h"
#include "core/routing.h"
#include "core/sorting.h"
#include "cpu/engine.h"

namespace octomoe::cpu {

int max_chunk_tokens(const core::Layer& layer, int top_k);
std::size_t layer_workspace_bytes(const core::Layer& layer, int tokens, int top_k);
/// With a `crew`, its threads take the place of OpenMP's.
void run_layer(const Engine& engine, const core::Layer& layer, const core::Batch& batch,
               std::byte* workspace, int threads, Crew* crew);

void route(const core::Routing& routing, int threads);
void sort(const core::Sorting& job);

void quantize(const core::Quantization& job, int threads);
void dequantize(const core::Matrix& matrix, int experts, float* out, int threads);

}  // namespace octomoe::cpu
