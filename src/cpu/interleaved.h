// Interleaved gate and up are multiplied as the one matrix that they are in memory, and their sums
// parted afterwards. Every other row at a time, neither the weights nor the scales are read in
// order.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/engine.h"

namespace octomoe::cpu {

/// Empty unless they are interleaved, with scales for each row or none. It is only for products,
/// which apply no bias or global scale.
inline std::optional<core::Matrix> gate_with_up(const core::Layer& layer) {
  core::Matrix both = layer.gate;
  if (both.scales.row_step != 2 || (both.scales.data != nullptr && !both.scales.is_per_row()))
    return std::nullopt;
  both.rows *= 2;
  both.row_stride_bytes /= 2;
  both.scales.row_step = 1;
  return both;
}

/// Lays out the sums of a tile of that matrix as a strip of gate and one of up in turn.
inline void part_sums(const Tile& tile, int inputs, float* sums) {
  for (int input = 0; input < inputs; ++input, sums += kSumStride) {
    for (int first = 0; first < tile.rows; first += kBlockRows) {
      float mixed[kBlockRows];
      std::copy_n(sums + first, kBlockRows, mixed);
      for (int row = 0; row < kStripRows; ++row) {
        sums[first + row] = mixed[2 * row];
        sums[first + kStripRows + row] = mixed[2 * row + 1];
      }
    }
  }
}

}  // namespace octomoe::cpu
