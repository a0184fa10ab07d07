// The BF16 product for few inputs. Weights are decoded in registers as they stream past, and each
// sum is a dot product along a row.
//
// A step is 128 columns of a row, which decode to four vectors in whatever order is cheapest. The
// inputs are rearranged to match, once for a tile. Scales multiply each step's FP32 sums, and zero
// points are taken off afterwards. Passes of a few inputs each go over the same four rows, and
// share the prefetching of later ones.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/avx512/step_decoders.h"
#include "cpu/avx512/zero_points.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/strip_scales.h"

namespace octomoe::cpu {

template <class Math>
class Bf16Stream {
 public:
  static bool serves(const Tile& tile, int count) {
    const core::Matrix& matrix = *tile.matrix;
    const core::Scales& scales = matrix.scales;
    const int bits = core::facts_of(matrix.format).bits;
    const bool in_groups = bits == 4 && scales.constant_over_cols(least_streamed_block(matrix)) &&
                           kStepCols % scales.block_cols == 0;
    // The scratch holds the inputs, a strip's scales, and each input's sum of each block.
    const int words =
        count * words_of(matrix) + (kStripRows + count) * StripScales<Isa>::blocks_of(matrix);
    return (bits <= 8 || matrix.format == Format::bf16) &&
           (in_groups || scales.constant_over_cols(kStepCols)) &&
           (tile.partner == nullptr || tile.partner->is_scaled_like(matrix)) &&
           words <= kArrangedWords;
  }

  static void multiply(const Tile& tile, const Word* const* inputs, int count, Upcoming& upcoming,
                       Scratch& scratch) {
    core::visit_format(tile.matrix->format, [&]<class Codes>(Codes) {
      if constexpr (requires { StepDecoder<Isa, Codes>::columns(0); }) {
        stream_tile<Codes>(tile, inputs, count, upcoming, scratch);
      }
    });
  }

 private:
  using Isa = Math::Isa;
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  using Words = Isa::Words;
  static constexpr int kStepWords = kStepCols / 2;
  static constexpr int kRows = 4;
  /// Some totals then live on the stack, which on Zen 4 costs less than decoding again.
  static constexpr int kPassInputs = 6;
  using Lead = RowsAhead<kRows, 8192>;

  /// Some of the inputs, with the same rows of a strip.
  struct Pass {
    const Word* x;  ///< [step][input][word].
    float* sums;
    int first_row;
    int first_byte;  ///< Of its part of the prefetching, in a row.
    int step_bytes;  ///< How far each step takes that.
  };

  static OCTOMOE_INLINE int words_of(const core::Matrix& matrix) {
    return core::ceil_div(matrix.cols, kStepCols) * kStepWords;
  }

  template <class Codes>
  static void stream_tile(const Tile& tile, const Word* const* inputs, int count,
                          Upcoming& upcoming, Scratch& scratch) {
    const core::Matrix& matrix = *tile.matrix;
    const int words = words_of(matrix);
    const int passes = core::ceil_div(count, kPassInputs);
    const auto first_input = [&](int pass) { return count * pass / passes; };
    for (int pass = 0; pass < passes; ++pass) {
      const int first = first_input(pass);
      const int taken = first_input(pass + 1) - first;
      for (int i = 0; i < taken; ++i) {
        arrange<Codes>(inputs[first + i], matrix.cols,
                       scratch.arranged + first * words + i * kStepWords, taken * kStepWords);
      }
    }
    auto* rest = reinterpret_cast<float*>(scratch.arranged + count * words);
    StripScales<Isa> grid(rest);
    const ZeroPoints<Math> zeros(matrix, inputs, count,
                                 rest + kStripRows * StripScales<Isa>::blocks_of(matrix));
    const int row_bytes = matrix.cols * Codes::kBits / 8;
    const int step_bytes = core::ceil_div(kStepCols * Codes::kBits / 8, passes);
    constexpr std::array<decltype(&stream_rows<Codes, 1>), kPassInputs> kPasses = {
        stream_rows<Codes, 1>, stream_rows<Codes, 2>, stream_rows<Codes, 3>,
        stream_rows<Codes, 4>, stream_rows<Codes, 5>, stream_rows<Codes, 6>};

    float* sums = scratch.sums;
    for_each_strip(tile, upcoming, [&](const Strip& strip, const Strip& next) {
      if constexpr (Codes::kScaled) {
        const Runs next_scales(next);
        next_scales.start().fetch(next_scales.lines());
        grid.read(strip);
      }
      const Lead ahead(strip, next, row_bytes);
      for (int row = 0; row < strip.rows; row += kRows) {
        for (int pass = 0, first = 0; pass < passes; ++pass) {
          const int end = first_input(pass + 1);
          kPasses[end - first - 1](strip, grid, ahead,
                                   {scratch.arranged + first * words, sums + first * kSumStride,
                                    row, row_bytes * pass / passes, step_bytes});
          first = end;
        }
      }
      zeros.subtract(strip, grid, sums);
      sums += kStripRows;
    });
  }

  /// An input has zeros up to the end of a vector, and nothing after that.
  template <class Codes>
  static void arrange(const Word* input, int cols, Word* x, int stride) {
    for (int col = 0; col < cols; col += kStepCols, x += stride) {
      Step parts = {};
#pragma GCC unroll 4
      for (int part = 0; part < kStepParts; ++part) {
        if (col + part * kPartCols >= cols) break;
        parts[part] = _mm512_loadu_si512(input + col / 2 + part * kLineWords);
      }
#pragma GCC unroll 4
      for (int part = 0; part < kStepParts; ++part) {
        const __m512i columns = StepDecoder<Isa, Codes>::columns(part);
        const __mmask32 late = _mm512_test_epi16_mask(columns, _mm512_set1_epi16(2 * kPartCols));
        _mm512_storeu_si512(
            x + part * kLineWords,
            _mm512_mask_blend_epi16(late, _mm512_permutex2var_epi16(parts[0], columns, parts[1]),
                                    _mm512_permutex2var_epi16(parts[2], columns, parts[3])));
      }
    }
  }

  /// Two rows share each load of an input.
  static OCTOMOE_INLINE void dot_pair(const Step (&weights)[2], const Word* x, Vector* sums) {
#pragma GCC unroll 4
    for (int part = 0; part < kStepParts; ++part) {
      const auto values = core::bit_cast<Vector>(load_once(x + part * kLineWords));
      sums[0] = Math::dot(core::bit_cast<Vector>(weights[0][part]), values, sums[0]);
      sums[1] = Math::dot(core::bit_cast<Vector>(weights[1][part]), values, sums[1]);
    }
  }

  /// Past the strip's last row it repeats that row; the sums have room for the surplus.
  template <class Codes, int kInputs>
  static void stream_rows(const Strip& strip, const StripScales<Isa>& grid, const Lead& shared,
                          const Pass& pass) {
    constexpr int kStepBytes = kStepCols * Codes::kBits / 8;
    const StepDecoder<Isa, Codes> decoder;
    const Lead ahead = shared;
    const core::Scales& blocks = strip.matrix->scales;
    const int cols = strip.matrix->cols;
    const std::uint8_t* codes[kRows];
    const float* scales[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int row = least(pass.first_row + r, strip.rows - 1);
      codes[r] = strip.row(row);
      scales[r] = grid.values + row * grid.row_step;
    }
    // Among a step's blocks, the one in which a lane's eight 4-bit codes lie.
    const Words lane_cols = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 8;
    const auto lane_blocks = core::bit_cast<__m512i>(blocks.block_cols <= kStepCols
                                                         ? (lane_cols + blocks.first_col) >>
                                                               __builtin_ctz(blocks.block_cols)
                                                         : Words{});

    const Word* x = pass.x;
    const std::uintptr_t lead = ahead.of(pass.first_row);
    int due = pass.first_byte;
    int fetched = core::round_up(due, kLineBytes);
    Vector totals[kInputs][kRows] = {};
    const auto step = [&](int col, std::int64_t byte, int count) __attribute__((always_inline)) {
      for (due += pass.step_bytes; fetched < due; fetched += kLineBytes) ahead.fetch(lead, fetched);
      const int block = blocks.col_block(col);
      const auto scale_of = [&](int r) __attribute__((always_inline)) {
        if (Codes::kBits == 8) return F::all(scales[r][block]);
        const auto lanes = static_cast<__mmask16>(first_bits(core::ceil_div(count, 8)));
        return _mm512_maskz_permutexvar_ps(lanes, lane_blocks, F::load(scales[r] + block));
      };
#pragma GCC unroll 2
      for (int r = 0; r < kRows; r += 2) {
        Step weights[2];
        decoder.decode(codes[r] + byte, count * Codes::kBits / 8, weights[0]);
        decoder.decode(codes[r + 1] + byte, count * Codes::kBits / 8, weights[1]);
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) {
          Vector* const total = &totals[i][r];
          if constexpr (Codes::kScaled) {
            Vector sums[2] = {};
            dot_pair(weights, x + i * kStepWords, sums);
            total[0] = Isa::multiply_add(sums[0], scale_of(r), total[0]);
            total[1] = Isa::multiply_add(sums[1], scale_of(r + 1), total[1]);
          } else {
            dot_pair(weights, x + i * kStepWords, total);
          }
        }
        // Loading the inputs again for the next two rows is cheaper than spilling them.
        if (kInputs > 1) asm("" : "+r"(x));
      }
      x += kInputs * kStepWords;
    };
    int col = 0;
    std::int64_t byte = 0;
    for (; col + kStepCols <= cols; col += kStepCols, byte += kStepBytes) {
      step(col, byte, kStepCols);
    }
    if (col < cols) step(col, byte, cols - col);

#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      const Float4 four = Isa::sum_each(totals[i][0], totals[i][1], totals[i][2], totals[i][3]);
      std::memcpy(pass.sums + i * kSumStride + pass.first_row, &four, sizeof(four));
    }
  }
};

}  // namespace octomoe::cpu
