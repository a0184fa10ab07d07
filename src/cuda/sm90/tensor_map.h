// Describing the GEMM's operands to TMA. Past an edge come zeros.
#pragma once

#include "cuda/sm90/params.h"

namespace octomoe::cuda::sm90 {

/// A box is `box_bytes` of half a tile's weight rows. Weights that `stream` from memory, once, come
/// 1 to 4% faster when L2 fetches two lines at a time.
CUtensorMap weight_map(const core::Matrix& matrix, int box_bytes, int experts, bool stream);

/// A box is one panel of half a tile's rows.
CUtensorMap row_map(const Activations& rows, int count, int box_rows);

}  // namespace octomoe::cuda::sm90
