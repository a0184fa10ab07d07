// When routing on a GPU needs no softmax over all the experts.
#pragma once

#include "core/routing.h"

namespace octomoe::cuda {

/// The logits are in the order of their softmax, and renormalising cancels its sum.
OCTOMOE_INLINE bool ranks_logits(const core::Routing& routing) {
  return routing.score == Score::softmax && routing.renormalize && !routing.bias &&
         routing.top_groups == routing.groups;
}

}  // namespace octomoe::cuda
