// The stream of stream.h for 4-bit weights, which have to decode in half the time.
//
// A step takes a whole vector of codes, so each lane has eight columns of a row. They become signed
// bytes, and each in turn moves to the top of its word and converts. The inputs are rearranged to
// match, once for a tile. Beside what stream.h names, the Isa has
//   Bytes, shuffle(table, index)    a look-up within each 16 bytes, or 0 for a negative index
//   set_group(vector, n, value)     gives the value to lanes 4n to 4n + 3, for n from 1
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "cpu/engine.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/floats.h"
#include "cpu/vector/strip_scales.h"

namespace octomoe::cpu {

template <class Isa>
class NibbleStream {
 public:
  static OCTOMOE_INLINE bool serves(const Tile& tile, int count) {
    const auto fits = [](const core::Matrix* matrix) __attribute__((always_inline)) {
      return matrix == nullptr ||
             (core::facts_of(matrix->format).bits == 4 &&
              (matrix->scales.constant_over_cols(kGroupCols) || has_half_groups(*matrix)));
    };
    return fits(tile.matrix) && fits(tile.partner) &&
           (count + 1) * core::round_up(tile.matrix->cols, kStepCols) <= kArrangedWords;
  }

  static void multiply(const Tile& tile, const Word* const* inputs, int count, Upcoming& upcoming,
                       Scratch& scratch) {
    const int cols = tile.matrix->cols;
    const int padded = core::round_up(cols, kStepCols);
    auto* x = reinterpret_cast<float*>(scratch.arranged);
    for (int input = 0; input < count; ++input) {
      arrange(inputs[input], cols, x + input * kStepCols, count * kStepCols);
    }
    Operands operands = {x, StripScales<Isa>(x + count * padded), x + count * padded + padded / 2,
                         scratch.sums};
    for_each_strip(tile, upcoming, [&](const Strip& strip, const Strip& next) {
      const Runs next_scales(next);
      next_scales.start().fetch(next_scales.lines());
      operands.scales.read(strip);
      if (has_half_groups(*strip.matrix)) {
        stream<Kind::e2m1_in_half_groups, Isa::kStreamInputs>(strip, next, operands, count);
      } else if (has_e2m1(*strip.matrix)) {
        stream<Kind::e2m1, Isa::kStreamInputs>(strip, next, operands, count);
      } else if (strip.matrix->zeros.data == nullptr) {
        stream<Kind::centred, Isa::kStreamInputs>(strip, next, operands, count);
      } else {
        read_zeros(strip, operands);
        stream<Kind::with_zeros, Isa::kStreamInputs>(strip, next, operands, count);
      }
      operands.sums += kStripRows;
    });
  }

 private:
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  using Words = Isa::Words;
  using Bytes = Isa::Bytes;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kLaneCols = 8;
  static constexpr int kStepCols = kLaneCols * kLanes;
  static constexpr int kGroupCols = 32;  ///< In 16 bytes.

  enum class Kind : std::uint8_t { e2m1, e2m1_in_half_groups, centred, with_zeros };

  static OCTOMOE_INLINE bool has_e2m1(const core::Matrix& matrix) {
    return core::facts_of(matrix.format).zero == 0;
  }

  /// Whether each two lanes have a scale. Those of a strip then take the zero points' room too.
  static OCTOMOE_INLINE bool has_half_groups(const core::Matrix& matrix) {
    const core::Scales& scales = matrix.scales;
    return has_e2m1(matrix) && scales.block_cols == kGroupCols / 2 && scales.first_col == 0;
  }

  struct Operands {
    const float* x;  ///< [step][input][column of a lane][lane].
    StripScales<Isa> scales;
    float* zeros;  ///< Laid out as the scales, with the zero point in each byte.
    float* sums;
  };

  /// Also makes up for the codes being at the top of their words.
  static void arrange(const Word* input, int cols, float* x, int step_floats) {
    for (int col = 0; col < cols; col += kStepCols, x += step_floats) {
      float values[kStepCols];
      if (col + kStepCols <= cols) {
        std::memcpy(values, input + col, sizeof(values));
      } else {
        std::memset(values, 0, sizeof(values));
        std::memcpy(values, input + col, (cols - col) * sizeof(float));
      }
      for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 8
        for (int at = 0; at < kLaneCols; ++at) {
          x[at * kLanes + lane] = values[lane * kLaneCols + at] * 0x1p-24F;
        }
      }
    }
  }

  static void read_zeros(const Strip& strip, const Operands& operands) {
    const core::Matrix& matrix = *strip.matrix;
    const int blocks = StripScales<Isa>::blocks_of(matrix);
    const std::int64_t stride = matrix.zeros.col_stride;
    const unsigned mask = matrix.zero_mask();
    for (int row = 0; row < operands.scales.rows; ++row) {
      const std::uint8_t* bytes = &matrix.zero_byte(strip.expert, strip.first_row + row, 0);
      const unsigned shift = matrix.zero_shift(strip.first_row + row);
      float* zeros = operands.zeros + row * blocks;
      for (int block = 0; block < blocks; ++block) {
        zeros[block] = core::bit_cast<float>((bytes[block * stride] >> shift & mask) * 0x01010101U);
      }
    }
  }

  template <Kind kKind, int kInputs>
  static void stream(const Strip& strip, const Strip& next, const Operands& operands, int count) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return stream<kKind, kInputs - 1>(strip, next, operands, count);
    }
    constexpr int kRows = 4 * kInputs <= kLanes ? 2 : 1;
    const RowsAhead<kRows> ahead(strip, next, strip.matrix->cols / 2);
    for (int row = 0; row < strip.rows; row += kRows) {
      stream_rows<kKind, kRows, kInputs>(strip, row, ahead, operands);
    }
  }

  /// Past the strip's last row it repeats that row; the sums have room for the surplus.
  template <Kind kKind, int kRows, int kInputs>
  static OCTOMOE_INLINE void stream_rows(const Strip& strip, int first,
                                         const RowsAhead<kRows>& ahead, const Operands& operands) {
    const core::Scales& scales = strip.matrix->scales;
    const int cols = strip.matrix->cols;
    const std::uintptr_t lead = ahead.of(first);
    const std::uint8_t* codes[kRows];
    std::int64_t scale_index[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int row = least(first + r, strip.rows - 1);
      codes[r] = strip.row(row);
      scale_index[r] = row * operands.scales.row_step;
    }

    Vector totals[kInputs][4] = {};
    const auto step = [&](int col, int bytes) __attribute__((always_inline)) {
      int blocks[kStepCols / kGroupCols];
#pragma GCC unroll 4
      for (int group = 0; group < kStepCols / kGroupCols; ++group) {
        blocks[group] = scales.col_block(col + least(group * kGroupCols, 2 * bytes - 1));
      }
      Bytes values[kRows][2];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        Words packed = {};
        std::memcpy(&packed, codes[r] + col / 2, bytes);
        const Vector zeros = spread(operands.zeros + scale_index[r], blocks);
        values[r][0] = to_signed<kKind>(packed, zeros);
        values[r][1] = to_signed<kKind>(packed >> 4, zeros);
      }
      dot<kRows, kInputs>(
          values, operands.x + col * kInputs,
          [&](int r, const Vector(&partial)[kInputs]) __attribute__((always_inline)) {
            const float* own = operands.scales.values + scale_index[r];
            const Vector scale =
                kKind == Kind::e2m1_in_half_groups
                    ? twice_each(own + col / (2 * kLaneCols), core::ceil_div(bytes, kLaneCols),
                                 std::make_integer_sequence<int, kLanes>())
                    : spread(own, blocks);
#pragma GCC unroll 8
            for (int i = 0; i < kInputs; ++i)
              totals[i][r] = Isa::multiply_add(partial[i], scale, totals[i][r]);
          });
    };
    int col = 0;
    for (; col + kStepCols <= cols; col += kStepCols) {
      ahead.fetch(lead, col / 2);
      step(col, sizeof(Bytes));
    }
    if (col < cols) {
      ahead.fetch(lead, col / 2);
      step(col, (cols - col) / 2);
    }

#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      const Float4 four = Isa::sum_each(totals[i][0], totals[i][1], totals[i][2], totals[i][3]) *
                          (kKind == Kind::e2m1 || kKind == Kind::e2m1_in_half_groups ? 0.5F : 1);
      std::memcpy(operands.sums + i * kSumStride + first, &four, kRows * sizeof(float));
    }
  }

  /// Gives each group's lanes the value of its block.
  static OCTOMOE_INLINE Vector spread(const float* values,
                                      const int (&blocks)[kStepCols / kGroupCols]) {
    Vector result = F::all(values[blocks[0]]);
#pragma GCC unroll 4
    for (int group = 1; group < kStepCols / kGroupCols; ++group) {
      result = Isa::set_group(result, group, values[blocks[group]]);
    }
    return result;
  }

  /// Gives each two lanes one of `count` values, and zeros to any that are left.
  template <int... kLane>
  static OCTOMOE_INLINE Vector twice_each(const float* values, int count,
                                          std::integer_sequence<int, kLane...> /*lanes*/) {
    const Vector read = F::load(values);
    const Vector pairs = __builtin_shufflevector(read, read, (kLane / 2)...);
    if (count == kLanes / 2) return pairs;
    return Words{(kLane / 2)...} < count ? pairs : Vector{};
  }

  /// The same 16 bytes throughout a vector.
  static OCTOMOE_INLINE Bytes repeated(std::uint32_t a, std::uint32_t b, std::uint32_t c,
                                       std::uint32_t d) {
    const std::uint32_t four[] = {a, b, c, d};
    Words words = {};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane)
      words[lane] = static_cast<std::int32_t>(four[lane % 4]);
    return core::bit_cast<Bytes>(words);
  }

  /// The values of the low nibbles. Those of E2M1 are doubled, which makes them whole.
  template <Kind kKind>
  static OCTOMOE_INLINE Bytes to_signed(Words packed, Vector zeros) {
    const Bytes codes = core::bit_cast<Bytes>(packed) & 15;
    if constexpr (kKind == Kind::with_zeros) return codes - core::bit_cast<Bytes>(zeros);
    if constexpr (kKind == Kind::centred) return codes - core::Int4::kZero;
    return Isa::shuffle(repeated(0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC), codes);
  }

  static OCTOMOE_INLINE Words at_top(Bytes values, unsigned byte) {
    const auto words = core::bit_cast<Words>(values);
    if (byte == 0) return words << 24;
    if (byte == 3) return words & ~0xFFFFFF;
    const auto take = [&](unsigned word) { return (4 * word + byte) << 24U | 0x808080U; };
    return core::bit_cast<Words>(
        Isa::shuffle(values, repeated(take(0), take(1), take(2), take(3))));
  }

  /// Gives take(row, its sum with each input). `values` has each row's even and odd columns.
  template <int kRows, int kInputs, class Take>
  static OCTOMOE_INLINE void dot(const Bytes (&values)[kRows][2], const float* x, Take take) {
    Vector sums[kRows][kInputs];
#pragma GCC unroll 8
    for (int at = 0; at < kLaneCols; ++at) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const auto weights = __builtin_convertvector(at_top(values[r][at % 2], at / 2), Vector);
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) {
          const Vector input = F::load(x + i * kStepCols + at * kLanes);
          Vector& sum = sums[r][i];
          sum = at == 0 ? weights * input : Isa::multiply_add(weights, input, sum);
          // Keeps the chains side by side. The compiler would finish one before the next.
          asm volatile("" : "+v"(sum));
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) take(r, sums[r]);
  }
};

}  // namespace octomoe::cpu
