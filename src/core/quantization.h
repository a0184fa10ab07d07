// The checked description of quantising a stack of matrices, and how one block of them is done.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/element.h"
#include "core/formats/table.h"
#include "core/layer.h"
#include "core/portable.h"

namespace octomoe::core {

/// The rows or columns [begin, end) that one scale covers.
struct Span {
  int begin;
  int end;
};

/// How far a block's values reach on each side of zero.
struct Reach {
  float below = 0;
  float above = 0;

  /// NaN counts as infinite, so that it spoils its block's scale: its code is read as a number.
  OCTOMOE_INLINE void add(float value) {
    below = fmaxf(below, -value);
    above = fmaxf(above, std::isnan(value) ? INFINITY : value);
  }
};

struct Quantization {
  Array values;  ///< The first expert's [rows, cols].
  std::int64_t values_expert_stride = 0;
  Matrix into;  ///< Its codes, scales and any zero points are written. It has no offset.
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

  /// Does block `index` of blocks(). Each of `lanes` threads calls it, and `merge` makes the
  /// largest of their numbers known to all.
  template <class Merge>
  OCTOMOE_INLINE void quantize_block(std::int64_t index, int lane, int lanes, Merge merge) const {
    const std::int64_t strip = index / col_blocks();
    const Block block{
        static_cast<int>(strip / row_blocks()),
        span(static_cast<int>(strip % row_blocks()), into.scales.block_rows, into.rows),
        span(static_cast<int>(index % col_blocks()), into.scales.block_cols, into.cols)};
    Reach reach;
    for (int row = block.rows.begin; row < block.rows.end; ++row) {
      for (int col = block.cols.begin + lane; col < block.cols.end; col += lanes) {
        reach.add(value(block.expert, row, col));
      }
    }
    reach = {merge(reach.below), merge(reach.above)};
    visit_format(into.format, [&]<class F>(F) {
      if constexpr (F::kScaled) write<F>(block, reach, lane, lanes);
    });
  }

 private:
  struct Block {
    int expert;
    Span rows;
    Span cols;
  };

  OCTOMOE_INLINE static Span span(int index, int block, int size) {
    const int begin = index * block;
    return {begin, size - begin < block ? size : begin + block};
  }

  [[nodiscard]] OCTOMOE_INLINE float value(int expert, int row, int col) const {
    return load_float(values.data, values.dtype,
                      expert * values_expert_stride + values.index(row, col));
  }

  /// Stores the least scale of its type that is no less than `least`, so that nothing saturates.
  [[nodiscard]] OCTOMOE_INLINE float store_scale(std::int64_t index, float least) const {
    const DType dtype = into.scales.dtype;
    void* data = const_cast<void*>(into.scales.data);
    if (dtype == DType::fp32) return static_cast<float*>(data)[index] = least;
    std::uint32_t bits = dtype == DType::e8m0   ? bit_cast<std::uint32_t>(least) >> 23U
                         : dtype == DType::bf16 ? float_to_bf16(least)
                                                : float_to_fp16(least);
    if (scale_from_bits(bits, dtype) < least) ++bits;
    if (dtype == DType::e8m0) {
      static_cast<std::uint8_t*>(data)[index] = bits;
    } else {
      static_cast<std::uint16_t*>(data)[index] = bits;
    }
    return scale_from_bits(bits, dtype);
  }

  /// Every lane stores the same scale and zero point.
  template <class F>
  OCTOMOE_INLINE void write(const Block& block, Reach reach, int lane, int lanes) const {
    const bool centred = into.zeros.data == nullptr;
    const float exact = centred ? fmaxf(reach.below, reach.above) * (1 / F::kLargest)
                                : (reach.below + reach.above) * (1 / (2 * F::kLargest + 1));
    const float scale =
        store_scale(into.scales.index(block.expert, block.rows.begin, block.cols.begin),
                    fmaxf(exact, kLeastScale));
    float zero = F::kZero;
    if (!centred) {
      zero = static_cast<float>(F::encode(reach.below / scale, 0));
      const_cast<std::uint8_t&>(into.zero_byte(block.expert, block.rows.begin, block.cols.begin)) =
          static_cast<std::uint8_t>(zero);
    }
    constexpr int kPacked = 8 / F::kBits;
    for (int row = block.rows.begin; row < block.rows.end; ++row) {
      auto* bytes = const_cast<std::uint8_t*>(into.row(block.expert, row));
      for (int col = block.cols.begin + lane * kPacked; col < block.cols.end;
           col += lanes * kPacked) {
        unsigned codes = 0;
        for (int i = 0; i < kPacked; ++i) {
          codes |= F::encode(value(block.expert, row, col + i) / scale, zero) << (i * F::kBits);
        }
        bytes[col / kPacked] = codes;
      }
    }
  }
};

}  // namespace octomoe::core
