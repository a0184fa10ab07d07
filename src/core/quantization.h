// The checked description of quantising a stack of matrices, and how one block of them is done.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/element.h"
#include "core/formats/table.h"
#include "core/layer.h"
#include "core/portable.h"
#include "core/scale_search.h"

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
    below = larger(below, -value);
    above = larger(above, std::isnan(value) ? INFINITY : value);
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
  /// Only for four bits, blocks of one row and the scale types of `can_search`. No block is shared.
  bool searches = false;

  [[nodiscard]] static bool can_search(const Matrix& matrix) {
    const bool is_one_row = static_cast<int>(matrix.scales.block_rows) == 1 || matrix.rows == 1;
    const bool is_coarse = matrix.format == Format::int4 && matrix.scales.dtype == DType::e8m0;
    return facts_of(matrix.format).bits == 4 && is_one_row && !is_coarse;
  }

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
  /// largest of their numbers known to all. A job that `searches` needs `kMaySearch`.
  template <bool kMaySearch = false, class Merge>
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
      if constexpr (F::kScaled) write<F, kMaySearch>(block, reach, share);
    });
  }

 private:
  struct Block {
    int expert;
    Span rows;
    Span cols;
  };

  struct Choice {
    std::uint32_t bits;  ///< The scale's.
    float zero;
    float divisor;  ///< Of the values, before they are rounded to codes.
  };

  OCTOMOE_INLINE static Span span(int index, int block, int size) {
    const int begin = index * block;
    return {begin, size - begin < block ? size : begin + block};
  }

  [[nodiscard]] OCTOMOE_INLINE float value(int expert, int row, int col) const {
    return load_float(values.data, values.dtype,
                      expert * values_expert_stride + values.index(row, col));
  }

  [[nodiscard]] OCTOMOE_INLINE std::uint32_t rounded_bits(float scale) const {
    const DType dtype = into.scales.dtype;
    return dtype == DType::fp32   ? bit_cast<std::uint32_t>(scale)
           : dtype == DType::e8m0 ? bit_cast<std::uint32_t>(scale) >> 23U
           : dtype == DType::bf16 ? float_to_bf16(scale)
                                  : float_to_fp16(scale);
  }

  /// The bits of the least scale of its type that is no less than `least`, so that nothing
  /// saturates.
  [[nodiscard]] OCTOMOE_INLINE std::uint32_t scale_bits(float least) const {
    const std::uint32_t bits = rounded_bits(least);
    return scale_from_bits(bits, into.scales.dtype) < least ? bits + 1 : bits;
  }

  /// The bits of the nearest E4M3 scale under a global one, as NVFP4's other writers choose it.
  template <class F>
  OCTOMOE_INLINE static std::uint32_t relative_scale_bits(Reach reach, float global) {
    const float largest = larger(reach.below, reach.above);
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

  /// What a block's values are divided by. A scale that has rounded to zero gives codes of zero.
  [[nodiscard]] OCTOMOE_INLINE float divisor(std::uint32_t bits, float global) const {
    if (bits == 0 && into.global_scale) return INFINITY;
    return scale_from_bits(bits, into.scales.dtype) * global;
  }

  template <class F>
  [[nodiscard]] OCTOMOE_INLINE Choice from_extremes(Reach reach, float global) const {
    const bool centred = into.zeros.data == nullptr;
    const float exact = centred ? larger(reach.below, reach.above) * (1 / F::kLargest)
                                : (reach.below + reach.above) * (1 / (2 * F::kLargest + 1));
    const std::uint32_t bits = into.global_scale ? relative_scale_bits<F>(reach, global)
                                                 : scale_bits(larger(kLeastScale, exact));
    const float step = divisor(bits, global);
    return {bits, centred ? F::kZero : static_cast<float>(F::encode(reach.below / step, 0)), step};
  }

  /// `plain` is the choice from the extremes. It stays where they are zero, NaN or near the ends of
  /// the scales' range.
  template <class F>
  [[nodiscard]] OCTOMOE_INLINE Choice searched(const Block& block, Reach reach, float global,
                                               Choice plain) const {
    const DType dtype = into.scales.dtype;
    const float largest = larger(reach.below, reach.above);
    const bool is_fp16 = dtype == DType::fp16;
    if (largest < (is_fp16 ? 0x1p-14F : 0x1p-100F) || largest > (is_fp16 ? 0x1p16F : 0x1p100F)) {
      return plain;
    }
    const auto own = [&](int col) { return value(block.expert, block.rows.begin, col); };
    if constexpr (F::kFormat == Format::int4) {
      auto tried = into.zeros.data != nullptr
                       ? shifted_integers<F>(reach.below, reach.above)
                       : centred_integers<F>(reach.above > reach.below ? largest : -largest);
      tried.try_on(block.cols.begin, block.cols.end, own);
      const auto best = tried.best(true);
      return {rounded_bits(best.scale / best.kept), best.zero, best.scale};
    } else {
      // NVFP4's scales go from 0.8 to 2.2 times the plain one, and MXFP4's down to an eighth.
      constexpr bool kFine = F::kGlobalScale;
      constexpr float kKept = kFine ? 0.9935F : 0.989F;  // Measured on Gaussian values.
      const ByteScales scales{static_cast<int>(plain.bits) + (kFine ? 9 : 0), kFine ? 0x7E : 0xFE};
      auto tried = scales.candidates<F, (kFine ? 12 : 4)>(global * kKept);
      tried.try_on(block.cols.begin, block.cols.end, [&](int col) { return fabsf(own(col)); });
      const auto best = tried.best(false);
      return {scales.bits(best.index), 0, best.scale};
    }
  }

  template <class F, bool kMaySearch>
  [[nodiscard]] OCTOMOE_INLINE Choice chosen(const Block& block, Reach reach) const {
    const float global = into.global_scale_at(block.expert, block.rows.begin);
    const Choice plain = from_extremes<F>(reach, global);
    if constexpr (kMaySearch && F::kBits == 4) {
      if (searches) return searched<F>(block, reach, global, plain);
    }
    return plain;
  }

  template <class F, bool kMaySearch>
  OCTOMOE_INLINE void write(const Block& block, Reach reach, Share share) const {
    const Choice choice = chosen<F, kMaySearch>(block, reach);
    const float scale = choice.divisor;
    const float zero = choice.zero;
    if (share.row == 0 && share.col == 0) store_scale(block, choice.bits, zero);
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
