// The checked description of quantising a stack of matrices.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/element.h"
#include "core/formats/fp8.h"
#include "core/layer.h"
#include "core/portable.h"

namespace octomoe::core {

/// The rows or columns [begin, end) that one scale covers.
struct Span {
  int begin;
  int end;
};

struct Quantization {
  Array values;  ///< The first expert's [rows, cols].
  std::int64_t values_expert_stride = 0;
  Matrix into;  ///< Its codes and FP32 scales are written. It has no offset.
  int experts = 0;

  [[nodiscard]] OCTOMOE_INLINE int row_blocks() const {
    return ceil_div<int>(into.rows, into.scales.block_rows);
  }
  [[nodiscard]] OCTOMOE_INLINE int col_blocks() const {
    return ceil_div<int>(into.cols, into.scales.block_cols);
  }
  [[nodiscard]] OCTOMOE_INLINE std::int64_t blocks() const {
    return std::int64_t{experts} * row_blocks() * col_blocks();
  }

  struct Block {
    int expert;
    Span rows;
    Span cols;
  };

  /// Block `index` of blocks().
  [[nodiscard]] OCTOMOE_INLINE Block block(std::int64_t index) const {
    const std::int64_t strip = index / col_blocks();
    return {static_cast<int>(strip / row_blocks()),
            span(static_cast<int>(strip % row_blocks()), into.scales.block_rows, into.rows),
            span(static_cast<int>(index % col_blocks()), into.scales.block_cols, into.cols)};
  }

  [[nodiscard]] OCTOMOE_INLINE float value(int expert, int row, int col) const {
    return load_float(values.data, values.dtype,
                      expert * values_expert_stride + values.index(row, col));
  }
  /// NaN counts as infinite, so that it spoils its block's scale: kernels read its code as a
  /// number.
  [[nodiscard]] OCTOMOE_INLINE float magnitude(int expert, int row, int col) const {
    const float number = value(expert, row, col);
    return std::isnan(number) ? INFINITY : fabsf(number);
  }
  OCTOMOE_INLINE void set_scale(const Block& block, float scale) const {
    const std::int64_t index = into.scales.index(block.expert, block.rows.begin, block.cols.begin);
    static_cast<float*>(const_cast<void*>(into.scales.data))[index] = scale;
  }
  OCTOMOE_INLINE void set_code(int expert, int row, int col, float scale) const {
    const_cast<std::uint8_t*>(into.row(expert, row))[col] =
        float_to_fp8(value(expert, row, col) / scale);
  }

 private:
  OCTOMOE_INLINE static Span span(int index, int block, int size) {
    const int begin = index * block;
    return {begin, size - begin < block ? size : begin + block};
  }
};

}  // namespace octomoe::core
