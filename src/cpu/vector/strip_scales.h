// All of a strip's scales, converted ahead of a stream that reads them by vectors.
#pragma once

#include <cstdint>

#include "cpu/engine.h"
#include "cpu/vector/floats.h"

namespace octomoe::cpu {

template <class Isa>
struct StripScales {
  float* values;     ///< [row][block].
  int rows = 0;      ///< 1 if the strip's rows share theirs,
  int row_step = 0;  ///< and then this is 0.

  OCTOMOE_INLINE explicit StripScales(float* memory) : values(memory) {}

  static OCTOMOE_INLINE int blocks_of(const core::Matrix& matrix) {
    return matrix.scales.col_block(matrix.cols - 1) + 1;
  }

  OCTOMOE_INLINE void read(const Strip& strip) {
    const core::Scales& all = strip.matrix->scales;
    const int blocks = blocks_of(*strip.matrix);
    const bool shared =
        all.row_block(strip.first_row) == all.row_block(strip.first_row + strip.rows - 1);
    rows = shared ? 1 : strip.rows;
    row_step = shared ? 0 : blocks;
    const bool dense = all.is_per_row() && (all.col_stride == 1 || blocks == 1) &&
                       all.row_step * all.row_stride == blocks;
    const int rows_at_once = dense ? rows : 1;
    for (int row = 0; row < rows; row += rows_at_once) {
      const std::int64_t first = all.row_index(strip.expert, strip.first_row + row);
      Floats<Isa>::read(static_cast<const char*>(all.data) + first * core::size_bytes(all.dtype),
                        all.dtype, dense ? 1 : all.col_stride, rows_at_once * blocks,
                        values + row * blocks);
    }
  }
};

}  // namespace octomoe::cpu
