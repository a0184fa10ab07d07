// Zero points, for a BF16 product that took each code less its format's default. What it lacks is
//
//   sum over blocks of (default - zero) * scale * (the sum of the input's columns in the block)
//
// which is a product with one term for a block, in place of a subtraction for every weight.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "cpu/avx512/step_decoders.h"
#include "cpu/vector/strip_scales.h"

namespace octomoe::cpu {

/// It does nothing for a matrix without zero points. Blocks must hold whole parts of a step.
template <class Math>
class ZeroPoints {
  using Isa = Math::Isa;
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  using Words = Isa::Words;

 public:
  /// `memory` has room for each input's sum of each block.
  ZeroPoints(const core::Matrix& matrix, const Word* const* inputs, int count, float* memory)
      : block_sums_(memory),
        blocks_(StripScales<Isa>::blocks_of(matrix)),
        count_(matrix.zeros.data != nullptr ? count : 0) {
    for (int input = 0; input < count_; ++input) {
      sum_blocks(matrix, inputs[input], memory + input * blocks_);
    }
  }

  /// Overwrites the strip's scales.
  void subtract(const Strip& strip, const StripScales<Isa>& grid, float* sums) const {
    if (count_ == 0) return;
    const core::Zeros& zeros = strip.matrix->zeros;
    const core::Scales& scales = strip.matrix->scales;
    const bool dense = scales.is_per_row() && !zeros.packed && zeros.col_stride == 1 &&
                       scales.row_step * zeros.row_stride == blocks_;
    const int rows_at_once = dense ? grid.rows : 1;
    for (int row = 0; row < grid.rows; row += rows_at_once) {
      to_offsets(strip, row, rows_at_once * blocks_, grid.values + row * blocks_);
    }
    for (int input = 0; input < count_; ++input, sums += kSumStride) {
      for (int row = 0; row < strip.rows; row += 4) {
        Vector totals[4] = {};
        for (int block = 0; block < blocks_; block += Isa::kLanes) {
          const Vector x = load_from(block_sums_ + input * blocks_, block);
#pragma GCC unroll 4
          for (int r = 0; r < 4; ++r) {
            const float* offsets = grid.values + least(row + r, strip.rows - 1) * grid.row_step;
            totals[r] = Isa::multiply_add(load_from(offsets, block), x, totals[r]);
          }
        }
        Float4 four;
        std::memcpy(&four, sums + row, sizeof(four));
        four += Isa::sum_each(totals[0], totals[1], totals[2], totals[3]);
        std::memcpy(sums + row, &four, sizeof(four));
      }
    }
  }

 private:
  static OCTOMOE_INLINE __mmask16 first_lanes(int count) {
    return first_bits(least(count, Isa::kLanes));
  }

  [[nodiscard]] OCTOMOE_INLINE Vector load_from(const float* values, int block) const {
    return _mm512_maskz_loadu_ps(first_lanes(blocks_ - block), values + block);
  }

  void sum_blocks(const core::Matrix& matrix, const Word* input, float* sums) const {
    const Vector ones = F::of_bits(Words{} + 0x3F803F80);
    std::memset(sums, 0, blocks_ * sizeof(float));
    for (int col = 0; col < matrix.cols; col += kStepCols) {
      const int parts = least(core::ceil_div(matrix.cols - col, kPartCols), kStepParts);
      const auto pairs = [&](int part) __attribute__((always_inline)) {
        if (part >= parts) return Vector{};
        return Math::dot(F::load(input + col / 2 + part * kLineWords), ones, Vector{});
      };
      const Float4 four = Isa::sum_each(pairs(0), pairs(1), pairs(2), pairs(3));
      for (int part = 0; part < parts; ++part) {
        sums[matrix.scales.col_block(col + part * kPartCols)] += four[part];
      }
    }
  }

  /// Multiplies `count` scales, from a row's first, by the default less each zero point.
  static OCTOMOE_INLINE void to_offsets(const Strip& strip, int row, int count, float* scales) {
    const core::Matrix& matrix = *strip.matrix;
    const std::uint8_t* bytes = &matrix.zero_byte(strip.expert, strip.first_row + row, 0);
    const std::int64_t stride = matrix.zeros.col_stride;
    const auto shift = static_cast<int>(matrix.zero_shift(strip.first_row + row));
    const auto mask = static_cast<int>(matrix.zero_mask());
    const int usual = core::facts_of(matrix.format).zero;
    if (stride != 1) {
      for (int at = 0; at < count; ++at) {
        scales[at] *= static_cast<float>(usual - (bytes[at * stride] >> shift & mask));
      }
      return;
    }
    for (int at = 0; at < count; at += Isa::kLanes) {
      const __mmask16 lanes = first_lanes(count - at);
      const auto zeros = core::bit_cast<Words>(
          _mm512_maskz_cvtepu8_epi32(lanes, _mm_maskz_loadu_epi8(lanes, bytes + at)));
      const Vector offsets = __builtin_convertvector(usual - (zeros >> shift & mask), Vector);
      _mm512_mask_storeu_ps(scales + at, lanes,
                            offsets * _mm512_maskz_loadu_ps(lanes, scales + at));
    }
  }

  const float* block_sums_;  ///< [input][block].
  int blocks_;
  int count_;
};

}  // namespace octomoe::cpu
