// The layers that the wgmma pipeline takes, how it multiplies them, and its workspace.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "core/layer.h"
#include "cuda/sm90/schedule.h"
#include "cuda/sm90/shape.h"

namespace octomoe::cuda::sm90 {

/// Why this pipeline cannot take the layer, or null if it can.
const char* obstacle(const core::Layer& given, Precision precision);

/// Whether a8 would multiply in 8 bits. Otherwise it rounds the activations and multiplies in BF16.
bool has_8_bit_products(const core::Layer& given);

/// Whether a batch of that many slots takes less time with a8.
bool a8_is_faster(const core::Layer& given, std::int64_t slots);

/// Whether four-bit weights have scales that make no runs: see formats/scale_runs.h.
bool gathers_scales(const core::Layer& given);

Arithmetic arithmetic_of(const core::Layer& given, Precision precision);

/// Only the result's sizes, and the edges of its scale blocks, mean anything.
core::Matrix with_lead(core::Matrix matrix, int rows, int cols);

/// The layer as the kernels tile it: see Operand::lead_rows and formats/lane_scales.h.
core::Layer as_tiled(const core::Layer& given, Precision precision);

int max_chunk_tokens(const core::Layer& given, Precision precision, int top_k);

Buffers carve(core::Arena& arena, const core::Layer& layer, Arithmetic arithmetic, int tokens,
              int top_k, const Choices& choices);

std::size_t workspace_bytes(const core::Layer& layer, Precision precision, int tokens, int top_k);

}  // namespace octomoe::cuda::sm90
