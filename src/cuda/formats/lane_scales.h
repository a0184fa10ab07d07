// The fast kernels read one scale word for each 16 bytes of a lane's codes. A format whose blocks
// are half as long gets its scales two to a word.
#pragma once

#include <cstdint>

#include "core/layer.h"

namespace octomoe::cuda {

/// Whether each row is whole, aligned words of 16 bytes, which is what a lane loads.
inline bool has_lane_words(const core::Matrix& matrix) {
  return matrix.is_aligned(16) && matrix.cols * core::facts_of(matrix.format).bits % 128 == 0;
}

/// Whether 16 bytes of codes take no more than one word of scales. Ask after with_lane_scales().
inline bool has_lane_scales(const core::Matrix& matrix) {
  return core::facts_of(matrix.format).block_cols != 16 ||
         core::size_bytes(matrix.scales.dtype) == 2;
}

/// Describes each two bytes of such scales as one 16-bit word, if they are aligned for that. Only
/// the format's own file makes sense of its bits.
inline core::Matrix with_lane_scales(core::Matrix matrix) {
  core::Scales& scales = matrix.scales;
  const auto address = reinterpret_cast<std::intptr_t>(scales.data);
  if (has_lane_scales(matrix) || scales.col_stride != 1 ||
      (matrix.cols | scales.first_col) % 32 != 0 ||
      (address | scales.expert_stride | scales.row_stride) % 2 != 0) {
    return matrix;
  }
  scales.dtype = DType::bf16;
  scales.block_cols = 32;
  scales.expert_stride /= 2;
  scales.row_stride /= 2;
  return matrix;
}

inline core::Layer with_lane_scales(core::Layer layer) {
  for (core::Matrix* matrix : {&layer.gate, &layer.up, &layer.down})
    *matrix = with_lane_scales(*matrix);
  return layer;
}

}  // namespace octomoe::cuda
