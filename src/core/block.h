// The checked description of what an MoE block has beside its routed experts.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "core/routing.h"

namespace octomoe::core {

/// No back end fuses a block for more tokens than this.
inline constexpr int kMaxBlockTokens = 16;

struct Block {
  Projection router;
  Projection shared_gate;  ///< Gives the logit of the shared expert's weight, or has no rows.
  Routing routing;
  const Layer* shared = nullptr;  ///< One expert.
  Array shared_out;  ///< [tokens, hidden], for its result. It may be the batch's `add`.
  float shared_scale = 1;
  std::uint16_t* h = nullptr;  ///< Scratch: [tokens, its intermediate].
};

}  // namespace octomoe::core
