// Choosing a GPU pipeline. A pure function of the layer's description, the batch's size and the
// GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "core/layer.h"
#include "cuda/gpu.h"

namespace octomoe::cuda {

/// The values of core::Choice::variant.
enum class Pipeline : std::uint8_t { stream, wgmma, general, staged };

core::Choice plan(const core::Layer& layer, const Gpu& gpu, int tokens, int top_k,
                  const Tuning& tuning);

/// Whether the first decode kernel chooses the experts, in place of a kernel before it.
bool routes_itself(const core::Layer& layer, const core::Routing& routing, const core::Batch& batch,
                   const core::Choice& choice, const Gpu& gpu);

std::size_t workspace_bytes(const core::Layer& layer, const Gpu& gpu, int tokens, int top_k);

}  // namespace octomoe::cuda
