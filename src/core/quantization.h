// The checked description of quantising a stack of matrices, and how one block of them is done.
#pragma once

#include <algorithm>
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

/// A thread's place among those that share a block: they take its rows, and its columns, in turn.
struct Share {
  int row = 0;
  int rows = 1;
  int col = 0;
  int cols = 1;
};

struct Quantization {
  Array values;  ///< The first expert's [rows, cols].
  std::int64_t values_expert_stride = 0;
  Matrix into;  ///< Its codes, scales and any zero points are written. It has no offset.
                ///< Any global scale is read.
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

  /// Whether a block has enough rows and values to keep many threads busy.
  [[nodiscard]] bool has_large_blocks() const {
    const std::int64_t rows = std::min<int>(into.rows, into.scales.block_rows);
    return rows >= 32 && rows * std::min<int>(into.cols, into.scales.block_cols) >= 1 << 17;
  }

  /// Does block `index` of blocks(). Each thread that shares it calls this, and `merge` makes the
  /// largest of their numbers known to all.
  template <class Merge>
  OCTOMOE_INLINE void quantize_block(std::int64_t index, Share share, Merge merge) const {
    const std::int64_t strip = index / col_blocks();
    const Block block{
        static_cast<int>(strip / row_blocks()),
        span(static_cast<int>(strip % row_blocks()), into.scales.block_rows, into.rows),
        span(static_cast<int>(index % col_blocks()), into.scales.block_cols, into.cols)};
    Reach reach;
    for (int row = block.rows.begin + share.row; row < block.rows.end; row += share.rows) {
      for (int col = block.cols.begin + share.col; col < block.cols.end; col += share.cols) {
        reach.add(value(block.expert, row, col));
      }
    }
    reach = {merge(reach.below), merge(reach.above)};
    visit_format(into.format, [&]<class F>(F) {
      if constexpr (F::kScaled) write<F>(block, reach, share);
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

  /// The bits of the least scale of its type that is no less than `least`, so that nothing
  /// saturates.
  [[nodiscard]] OCTOMOE_INLINE std::uint32_t scale_bits(float least) const {
    const DType dtype = into.scales.dtype;
    const std::uint32_t bits = dtype == DType::fp32   ? bit_cast<std::uint32_t>(least)
                               : dtype == DType::e8m0 ? bit_cast<std::uint32_t>(least) >> 23U
                               : dtype == DType::bf16 ? float_to_bf16(least)
                                                      : float_to_fp16(least);
    return scale_from_bits(bits, dtype) < least ? bits + 1 : bits;
  }

  /// The bits of the nearest E4M3 scale under a global one, as NVFP4's other writers choose it.
  template <class F>
  OCTOMOE_INLINE static std::uint32_t relative_scale_bits(Reach reach, float global) {
    const float largest = fmaxf(reach.below, reach.above);
    if (largest == 0) return 0;
    return float_to_fp8(largest == INFINITY ? NAN : largest / (F::kLargest * global));
  }

  OCTOMOE_INLINE void store_scale(const Block& block, std::uint32_t bits, float zero) const {
    const std::int64_t index = into.scales.index(block.expert, block.rows.begin, block.cols.begin);
    void* data = const_cast<void*>(into.scales.data);
    if (into.scales.dtype == DType::fp32) {
      static_cast<float*>(data)[index] = bit_cast<float>(bits);
    } else if (size_bytes(into.scales.dtype) == 1) {
      static_cast<std::uint8_t*>(data)[index] = bits;
    } else {
      static_cast<std::uint16_t*>(data)[index] = bits;
    }
    if (into.zeros.data == nullptr) return;
    const_cast<std::uint8_t&>(into.zero_byte(block.expert, block.rows.begin, block.cols.begin)) =
        static_cast<std::uint8_t>(zero);
  }

  template <class F>
  OCTOMOE_INLINE void write(const Block& block, Reach reach, Share share) const {
    const bool centred = into.zeros.data == nullptr;
    const float exact = centred ? fmaxf(reach.below, reach.above) * (1 / F::kLargest)
                                : (reach.below + reach.above) * (1 / (2 * F::kLargest + 1));
    const float global = into.global_scale_at(block.expert, block.rows.begin);
    const std::uint32_t bits = into.global_scale ? relative_scale_bits<F>(reach, global)
                                                 : scale_bits(fmaxf(exact, kLeastScale));
    // A block whose scale has rounded to zero gets codes of zero.
    const float scale = bits == 0 && into.global_scale
                            ? INFINITY
                            : scale_from_bits(bits, into.scales.dtype) * global;
    const float zero = centred ? F::kZero : static_cast<float>(F::encode(reach.below / scale, 0));
    if (share.row == 0 && share.col == 0) store_scale(block, bits, zero);
    constexpr int kPacked = 8 / F::kBits;
    for (int row = block.rows.begin + share.row; row < block.rows.end; row += share.rows) {
      auto* bytes = const_cast<std::uint8_t*>(into.row(block.expert, row));
      for (int col = block.cols.begin + share.col * kPacked; col < block.cols.end;
           col += share.cols * kPacked) {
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
