// The stream of stream.h for 4-bit weights, which have to decode in half the time.
//
// A step takes a cache line of codes, so each lane has 8 or 16 columns of a row. Converting each
// code to FP32 would take twice as long as reading it, so they stay unsigned bytes. A lane's inputs
// become 16-bit integers under one power of two, once for a tile, and meet the codes a byte at a
// time. A lane's sum is then exact. To keep FP32's precision an input takes two terms, of which the
// second is what the first has rounded away. Beside what stream.h names, the Isa has
//   kNibbleTerms                    up to this many terms stream, kStreamInputs to a pass
//   Bytes, shuffle(table, index)    a look-up within each 16 bytes, or 0 for a negative index
//   permute(vector, index)          a look-up across the vector, by the low bits of each index
//   Halves, dot_pairs(a, b)         in each 16 bits, the dot product of unsigned a with signed b
//   add_pairs(halves, factor)       in each lane, factor times the sum of its halves
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/engine.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/floats.h"
#include "cpu/vector/passes.h"
#include "cpu/vector/strip_scales.h"

namespace octomoe::cpu {

template <class Isa>
class NibbleStream {
 public:
  /// How many inputs can stream past this matrix. It may be 0.
  static OCTOMOE_INLINE int most_inputs(const core::Matrix& matrix, bool keep_fp32) {
    if (core::facts_of(matrix.format).bits != 4 ||
        !matrix.scales.constant_over_cols(matrix.zeros.data == nullptr ? 16 : 32)) {
      return 0;
    }
    const int padded = core::round_up(matrix.cols, kStepCols);
    const int with_room = (kArrangedWords - padded / kLaneCols) / padded - 1;
    if (with_room < 0) return 0;
    return (with_room < Isa::kStreamInputs ? with_room : Isa::kNibbleTerms) / (keep_fp32 ? 2 : 1);
  }

  static OCTOMOE_INLINE bool serves(const Tile& tile, const Inputs& inputs) {
    return inputs.count <= most_inputs(*tile.matrix, inputs.keep_fp32) &&
           (tile.partner == nullptr ||
            inputs.count <= most_inputs(*tile.partner, inputs.keep_fp32));
  }

  static void multiply(const Tile& tile, const Inputs& inputs, const Word* const* rows,
                       Upcoming& upcoming, Scratch& scratch) {
    const int most = Isa::kStreamInputs / (inputs.keep_fp32 ? 2 : 1);
    in_passes(tile, inputs.count, most, upcoming, [&](int first, int count, Upcoming& after) {
      pass(tile, {.count = count, .keep_fp32 = inputs.keep_fp32}, rows + first, after, scratch,
           scratch.sums + first * kSumStride);
    });
  }

 private:
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  using Words = Isa::Words;
  using Halves = Isa::Halves;
  using Bytes = Isa::Bytes;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kStepCols = 2 * kLineBytes;
  static constexpr int kLaneCols = kStepCols / kLanes;
  static constexpr int kVectors = kLineBytes / sizeof(Bytes);
  static_assert(kVectors == 1 || kVectors == 2);

  static void pass(const Tile& tile, const Inputs& inputs, const Word* const* rows,
                   Upcoming& upcoming, Scratch& scratch, float* sums) {
    const int count = terms_of(inputs);
    const int cols = tile.matrix->cols;
    const int padded = core::round_up(cols, kStepCols);
    auto* x = reinterpret_cast<float*>(scratch.arranged);
    for (int input = 0; input < inputs.count; ++input) {
      arrange(rows[input], cols, x + input * kStepCols, inputs);
    }
    // A strip's scales take as much room as an input, or half of it beside zero points.
    float* scales = x + count * padded + padded / kLaneCols;
    Operands operands = {x, scratch.arranged + count * padded, StripScales<Isa>(scales),
                         scales + padded / 2, sums};
    const core::Scales* mapped = nullptr;
    for_each_strip(tile, upcoming, [&](const Strip& strip, const Strip& next) {
      const Runs next_scales(next);
      next_scales.start().fetch(next_scales.lines());
      operands.scales.read(strip);
      const core::Scales& own = strip.matrix->scales;
      if (mapped == nullptr || mapped->block_cols != own.block_cols ||
          mapped->first_col != own.first_col)
        map_blocks(*(mapped = &own), cols, operands.blocks);
      if (core::facts_of(strip.matrix->format).zero == 0) {
        stream<Kind::e2m1, Isa::kStreamInputs>(strip, next, operands, count);
      } else if (strip.matrix->zeros.data == nullptr) {
        stream<Kind::centred, Isa::kStreamInputs>(strip, next, operands, count);
      } else {
        read_zeros(strip, operands);
        stream<Kind::with_zeros, Isa::kStreamInputs>(strip, next, operands, count);
      }
      operands.sums += kStripRows;
    });
    for (int term = inputs.count; term < count; ++term) {
      const float* second = sums + term * kSumStride;
      float* first = sums + (term - inputs.count) * kSumStride;
      for (int at = 0; at < tile.strips() * kStripRows; at += kLanes)
        F::store(first + at, F::load(first + at) + F::load(second + at));
    }
  }

  /// A line's bytes, with each lane's columns in order. Two vectors trade words within 16 bytes.
  static OCTOMOE_INLINE void regroup(Words (&line)[kVectors]) {
    if constexpr (kVectors == 2) {
      const Vector a = F::of_bits(line[0]);
      const Vector b = F::of_bits(line[1]);
      line[0] = F::bits(__builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14));
      line[1] = F::bits(__builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15));
    }
  }

  /// The first of a lane's columns in a step.
  static constexpr int col_of(int lane) {
    return kLaneCols * (kVectors == 1 ? lane : lane % 2 + lane / 4 * 2 + lane / 2 % 2 * 4);
  }

  enum class Kind : std::uint8_t { e2m1, centred, with_zeros };

  /// All the inputs' first terms come before any second.
  static OCTOMOE_INLINE int terms_of(const Inputs& inputs) {
    return inputs.count * (inputs.keep_fp32 ? 2 : 1);
  }

  struct Operands {
    const float* x;  ///< [step][term], as Input.
    Word* blocks;    ///< [step][lane]: see map_blocks.
    StripScales<Isa> scales;
    float* zeros;  ///< Laid out as the scales.
    float* sums;
  };

  /// Finds each lane's block of a row. A step's lie within one vector of a row's scales, so a word
  /// has where that vector starts in its upper half, and the lane's place there in its lower.
  static void map_blocks(const core::Scales& scales, int cols, Word* blocks) {
    for (int col = 0; col < cols; col += kStepCols) {
      const int first = scales.col_block(col);
      for (int lane = 0; lane < kLanes; ++lane)
        *blocks++ = first << 16 | (scales.col_block(least(col + col_of(lane), cols - 1)) - first);
    }
  }

  /// E2M1's values are doubled, which makes them whole, and raised by this.
  static constexpr int kE2m1Zero = 12;

  /// The places of the vectors that one input has in a step. A value is unit * (256 * high + low).
  enum Input : std::uint8_t {
    kHigh = 0,  ///< Signed bytes: for each vector of codes, the even columns' and then the odd.
    kLow = 2 * kVectors,
    kUnit = 4 * kVectors,
    kLessSum = kUnit + 1,  ///< What a zero point of 1 adds to the lane's product.
    kLessCentre = kUnit + 2,
    kLessE2m1 = kUnit + 3,
  };

  static void arrange(const Word* input, int cols, float* x, const Inputs& inputs) {
    for (int col = 0; col < cols; col += kStepCols, x += terms_of(inputs) * kStepCols) {
      Word last[kStepCols];
      const Word* values = input + col;
      if (col + kStepCols > cols) {
        std::memset(last, 0, sizeof(last));
        values = static_cast<Word*>(std::memcpy(last, values, (cols - col) * sizeof(Word)));
      }
      float columns[kStepCols];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 16
        for (int at = 0; at < kLaneCols; ++at)
          columns[at * kLanes + lane] = core::bit_cast<float>(values[col_of(lane) + at]);
      }
      write_digits(columns, x);
      if (inputs.keep_fp32) write_digits(columns, x + inputs.count * kStepCols);
    }
  }

  /// `columns` is [column of a lane][lane], and is left with what the digits lack.
  static OCTOMOE_INLINE void write_digits(float* columns, float* x) {
    Words largest = Words{} + (15 << 23);  // The unit stays a normal number.
#pragma GCC unroll 16
    for (int at = 0; at < kLaneCols; ++at) {
      const Words size = F::bits(F::magnitude(F::load(columns + at * kLanes)));
      largest = size > largest ? size : largest;
    }
    // Once rounded, the largest is at most 127 * 256 units, so no carry overflows the high byte.
    const Words unit = (largest - (14 << 23) + 0x20000) & 0x7F800000;
    const Vector inverse = F::of_bits((254 << 23) - unit);
    Words digits[kUnit] = {};
    Words sum = {};
#pragma GCC unroll 16
    for (int at = 0; at < kLaneCols; ++at) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      const Vector value = F::load(columns + at * kLanes);
      const Vector raised = Isa::multiply_add(value, inverse, F::all(0x1.8p23F));
      F::store(columns + at * kLanes,
               Isa::multiply_add(0x1.8p23F - raised, F::of_bits(unit), value));
      const Words whole = F::bits(raised) & 0xFFFF;
      sum += (whole ^ 0x8000) - 0x8000;
      const int place = at / 8 * 2 + at % 2;
      digits[kHigh + place] |= ((whole + 128) >> 8 & 255) << at % 8 / 2 * 8;
      digits[kLow + place] |= (whole & 255) << at % 8 / 2 * 8;
    }
    std::memcpy(x, digits, sizeof(digits));
    const Vector scale = largest < 0x7F800000 ? F::of_bits(unit) : F::all(NAN);
    const Vector less_sum = -__builtin_convertvector(sum, Vector) * scale;
    F::store(x + kUnit * kLanes, scale);
    F::store(x + kLessSum * kLanes, less_sum);
    F::store(x + kLessCentre * kLanes, less_sum * core::Int4::kZero);
    F::store(x + kLessE2m1 * kLanes, less_sum * kE2m1Zero);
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
      int block = 0;
      for (; stride == 1 && block + kLanes <= blocks; block += kLanes) {
        const Words codes = Isa::widen(bytes + block) >> shift & static_cast<int>(mask);
        F::store(zeros + block, __builtin_convertvector(codes, Vector));
      }
      for (; block < blocks; ++block) {
        zeros[block] = static_cast<float>(bytes[block * stride] >> shift & mask);
      }
    }
  }

  template <Kind kKind, int kInputs>
  static void stream(const Strip& strip, const Strip& next, const Operands& operands, int count) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return stream<kKind, kInputs - 1>(strip, next, operands, count);
    }
    constexpr int kRows = kInputs <= 4 ? 2 : 1;
    const RowsAhead<kRows> ahead(strip, next, strip.matrix->cols / 2);
    for (int row = 0; row < strip.rows; row += kRows) {
      stream_rows<kKind, kRows, kInputs>(strip, row, ahead, operands);
    }
  }

  /// Past the strip's last row it repeats that row; the sums have room for the surplus.
  template <Kind kKind, int kRows, int kInputs>
  static OCTOMOE_INLINE void stream_rows(const Strip& strip, int first,
                                         const RowsAhead<kRows>& ahead, const Operands& operands) {
    const int cols = strip.matrix->cols;
    const std::uintptr_t lead = ahead.of(first);
    const std::uint8_t* codes[kRows];
    const float* scales[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int row = least(first + r, strip.rows - 1);
      codes[r] = strip.row(row);
      scales[r] = operands.scales.values + row * operands.scales.row_step;
    }
    const std::ptrdiff_t to_zeros = operands.zeros - operands.scales.values;

    // AVX2 has too few rows in flight to hide a step's latency, so with one input a step's products
    // are added during the next. The empty statements keep them there, and in registers.
    constexpr bool kDefers = kLanes == 8 && kInputs == 1;
    const float* const all_inputs = operands.x;
    const Word* const all_blocks = operands.blocks;
    Vector totals[kInputs][4] = {};
    Products products[kRows][kInputs];
    const auto inputs_at = [&](std::size_t byte) __attribute__((always_inline)) {
      const float* x = all_inputs + 2 * byte * kInputs;
      if (kLanes == 8) asm volatile("" : "+r"(x));  // Inputs kept for the next row would spill.
      return x;
    };
    const auto add = [&](int r, std::size_t byte, const float* x) __attribute__((always_inline)) {
      const Word* blocks = all_blocks + byte / (kLaneCols / 2);
      const float* own = scales[r] + (blocks[0] >> 16U);
      const Words places = F::bits(F::load(blocks));
      const Vector scale = Isa::permute(F::load(own), places);
      const Vector zeros = Isa::permute(F::load(own + to_zeros), places);
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
        const Vector sums = sums_of<kKind>(products[r][i], zeros, x + i * kStepCols);
        totals[i][r] = Isa::multiply_add(sums, scale, totals[i][r]);
      }
      if constexpr (kDefers) asm volatile("" : "+x"(totals[0][r]));
    };
    const auto step = [&](std::size_t byte, int bytes,
                          bool adds_last) __attribute__((always_inline)) {
      ahead.fetch(lead, static_cast<int>(byte));
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        Bytes weights[2 * kVectors];
        decode<kKind>(codes[r] + byte, bytes, weights);
        const float* x = inputs_at(byte);
        if (adds_last) add(r, byte - kLineBytes, x - kStepCols);
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) products[r][i] = products_of(weights, x + i * kStepCols);
        if constexpr (kDefers) {
          asm volatile("" : "+x"(products[r][0].high), "+x"(products[r][0].low));
        } else {
          add(r, byte, x);
        }
      }
    };
    const std::size_t row_bytes = cols / 2;
    std::size_t byte = 0;
    if (kDefers) {
      row_bytes >= kLineBytes ? step(0, kLineBytes, false) : step(0, cols / 2, false);
      byte = kLineBytes;
    }
    for (; byte + kLineBytes <= row_bytes; byte += kLineBytes) step(byte, kLineBytes, kDefers);
    if (byte < row_bytes) {
      step(byte, static_cast<int>(row_bytes - byte), kDefers);
      byte += kLineBytes;
    }
#pragma GCC unroll 4
    for (int r = 0; kDefers && r < kRows; ++r)
      add(r, byte - kLineBytes, inputs_at(byte - kLineBytes));

#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      const Float4 four = Isa::sum_each(totals[i][0], totals[i][1], totals[i][2], totals[i][3]) *
                          (kKind == Kind::e2m1 ? 0.5F : 1);
      std::memcpy(operands.sums + i * kSumStride + first, &four, kRows * sizeof(float));
    }
  }

  /// A line of codes, of which only `bytes` exist.
  template <Kind kKind>
  static OCTOMOE_INLINE void decode(const std::uint8_t* codes, int bytes,
                                    Bytes (&weights)[2 * kVectors]) {
    Words line[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) line[v] = load_codes(codes, v * kLanes * 4, bytes);
    regroup(line);
#pragma GCC unroll 4
    for (int at = 0; at < 2 * kVectors; ++at)
      weights[at] = low_nibbles<kKind>(line[at / 2] >> at % 2 * 4);
  }

  /// A vector from `first`, with zeros from `end` on.
  static OCTOMOE_INLINE Words load_codes(const std::uint8_t* codes, int first, int end) {
    if (first + kLanes * 4 <= end) return F::bits(F::load(codes + first));
    if (first >= end) return Words{};
    Words part = {};
    std::memcpy(&part, codes + first, end - first);
    return part;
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

  template <Kind kKind>
  static OCTOMOE_INLINE Bytes low_nibbles(Words packed) {
    const Bytes codes = core::bit_cast<Bytes>(packed) & 15;
    if constexpr (kKind != Kind::e2m1) return codes;
    return Isa::shuffle(repeated(0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC) + kE2m1Zero,
                        codes);
  }

  /// A step's weights times each of one input's digits.
  struct Products {
    Halves high;
    Halves low;
  };

  static OCTOMOE_INLINE Products products_of(const Bytes (&weights)[2 * kVectors], const float* x) {
    const auto with = [&](Input digits) __attribute__((always_inline)) {
      Halves sums = {};  // At most eight products of 24 and 128.
#pragma GCC unroll 4
      for (int at = 0; at < 2 * kVectors; ++at)
        sums +=
            Isa::dot_pairs(weights[at], core::bit_cast<Bytes>(F::load(x + (digits + at) * kLanes)));
      return sums;
    };
    return {with(kHigh), with(kLow)};
  }

  /// Each lane's sum with one input, before its scale.
  template <Kind kKind>
  static OCTOMOE_INLINE Vector sums_of(Products products, Vector zeros, const float* x) {
    const auto part = [&](int place) { return F::load(x + place * kLanes); };
    const Words sum = Isa::add_pairs(products.high, 256) + Isa::add_pairs(products.low, 1);
    const Vector correction = kKind == Kind::with_zeros ? zeros * part(kLessSum)
                              : kKind == Kind::centred  ? part(kLessCentre)
                                                        : part(kLessE2m1);
    return Isa::multiply_add(__builtin_convertvector(sum, Vector), part(kUnit), correction);
  }
};

}  // namespace octomoe::cpu
