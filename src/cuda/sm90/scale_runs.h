// Whether the loaders can stage a layer's four-bit scales, and where they find them.
#pragma once

#include <array>

#include "cuda/sm90/params.h"

namespace octomoe::cuda::sm90 {

/// Sets each operand's scale_runs, or returns false.
bool find_scale_runs(std::array<Operand, 3>& operands, int experts);

}  // namespace octomoe::cuda::sm90
