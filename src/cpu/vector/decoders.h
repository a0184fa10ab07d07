// Each format's codes as FP32, exactly.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/formats/table.h"
#include "cpu/engine.h"
#include "cpu/nvfp4.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/floats.h"

namespace octomoe::cpu {

/// Columns [begin, end) of a strip, to be decoded into its rows of a panel.
struct Columns {
  Strip strip;
  int begin;
  int end;
  bool scaled;    ///< Whether the weights take their scales now.
  int row_lines;  ///< To prefetch beside each row.
  Word* panel;
};

/// Calls visit(begin, end, scale offset) for each run of columns that shares a scale.
template <class Visit>
OCTOMOE_INLINE void for_each_run(const core::Scales& scales, int begin, int end, Visit visit) {
  for (int block = scales.col_block(begin); begin < end; ++block) {
    const int run_end = least(end, (block + 1) * scales.block_cols - scales.first_col);
    visit(begin, run_end, block * scales.col_stride);
    begin = run_end;
  }
}

/// The scale of each of a strip's rows at one column. There must be room for kStripRows.
template <class Isa>
void read_row_scales(const Strip& strip, int col, float* values) {
  const core::Scales& scales = strip.matrix->scales;
  const auto at = [&](int row) { return scales.at(strip.expert, strip.first_row + row, col); };
  if (scales.row_block(strip.first_row) == scales.row_block(strip.first_row + strip.rows - 1)) {
    const float shared = at(0);
    for (int row = 0; row < kStripRows; ++row) values[row] = shared;
  } else if (scales.block_rows == 1) {
    const std::int64_t first = scales.index(strip.expert, strip.first_row, col);
    Floats<Isa>::read(
        static_cast<const char*>(scales.data) + first * core::size_bytes(scales.dtype),
        scales.dtype, scales.row_step * scales.row_stride, strip.rows, values);
  } else {
    for (int row = 0; row < strip.rows; ++row) values[row] = at(row);
  }
}

template <class Isa, class F>
struct Decoder {
  using Vector = Isa::Vector;
  using Words = Isa::Words;

  /// What the decoded values are too small by.
  static constexpr float kFactor = std::is_same_v<F, core::Fp8> ? Isa::kFp8Factor : 1;

  static constexpr int bytes(int cols) { return F::kBits == 4 ? cols / 2 : cols * (F::kBits / 8); }

  static OCTOMOE_INLINE Vector decode(const std::uint8_t* codes, float zero) {
    if constexpr (F::kZero != 0) return raw(codes) - zero;
    return raw(codes);
  }

  /// Decodes fewer than kLanes codes. The other lanes are zero, whatever the zero point.
  static Vector decode_part(const std::uint8_t* codes, int count, float zero) {
    alignas(4) std::uint8_t padded[bytes(Isa::kLanes)] = {};
    std::memcpy(padded, codes, bytes(count));
    const Vector all = decode(padded, zero);
    Vector part = {};
    std::memcpy(&part, &all, count * sizeof(float));
    return part;
  }

  /// What decoded values are multiplied by, with the scale at `index`.
  static OCTOMOE_INLINE float factor(const core::Scales& scales, std::int64_t index) {
    if constexpr (!F::kScaled) return 1;
    if constexpr (std::is_same_v<F, core::Nvfp4>) {
      return kNvfp4.scales[static_cast<const std::uint8_t*>(scales.data)[index]];
    }
    return core::load_float(scales.data, scales.dtype, index) * kFactor;
  }

  /// Writes one row's FP32 values, and then a vector of zeros.
  static OCTOMOE_INLINE void decode_row(const Columns& columns, int index, Word* values) {
    const core::Matrix& matrix = *columns.strip.matrix;
    const int expert = columns.strip.expert;
    const int row = columns.strip.first_row + index;
    const std::uint8_t* codes = columns.strip.row(index);
    const std::int64_t scale_index = matrix.scales.row_index(expert, row);
    const auto run = [&](int begin, int end, std::int64_t offset) __attribute__((always_inline)) {
      decode_run(codes + bytes(begin), end - begin, matrix.zero<F>(expert, row, begin),
                 columns.scaled ? factor(matrix.scales, scale_index + offset) : kFactor,
                 values + (begin - columns.begin));
    };
    for_each_run(matrix.scales, columns.begin, columns.end, run);
    Floats<Isa>::store(values + (columns.end - columns.begin), Vector{});
  }

  /// The same for all the rows, into the panel. A run's scales are then found once for them all.
  static void decode_strip(const Columns& columns, Ahead& place) {
    const Strip strip = columns.strip;
    const core::Matrix& matrix = *strip.matrix;
    const std::int64_t stride = matrix.row_stride_bytes;
    const bool scaled = F::kScaled && columns.scaled;
    if constexpr (std::is_same_v<F, core::Nvfp4>) {
      if (scaled && matrix.scales.first_col == 0) return decode_nvfp4(columns, place);
    }
    Ahead ahead = place;
    const auto run = [&](int begin, int end, std::int64_t) __attribute__((always_inline)) {
      alignas(kLineBytes) float scales[kStripRows];
      if (scaled) read_row_scales<Isa>(strip, begin, scales);
      const int lines = begin == columns.begin ? columns.row_lines : 0;
      const std::uint8_t* codes = strip.row(0) + bytes(begin);
      Word* values = columns.panel + (begin - columns.begin);
      for (int row = 0; row < strip.rows; ++row, codes += stride, values += kPanelStride) {
        ahead.fetch(lines);
        decode_run(codes, end - begin, matrix.zero<F>(strip.expert, strip.first_row + row, begin),
                   scaled ? scales[row] * kFactor : kFactor, values);
      }
    };
    for_each_run(matrix.scales, columns.begin, columns.end, run);
    Word* const ends = columns.panel + (columns.end - columns.begin);
    for (int row = 0; row < strip.rows; ++row)
      Floats<Isa>::store(ends + row * kPanelStride, Vector{});
    place = ahead;
  }

 private:
  /// The same a row at a time, since a run of 16 columns is too short to repay its setting up.
  static void decode_nvfp4(const Columns& columns, Ahead& place) {
    constexpr int kCols = F::kBlockCols;
    const Strip strip = columns.strip;
    const core::Scales scales = strip.matrix->scales;
    const int count = columns.end - columns.begin;
    Ahead ahead = place;
    for (int row = 0; row < strip.rows; ++row) {
      ahead.fetch(columns.row_lines);
      const std::uint8_t* codes = strip.row(row) + bytes(columns.begin);
      std::int64_t index = scales.index(strip.expert, strip.first_row + row, columns.begin);
      Word* const values = columns.panel + row * kPanelStride;
      int col = 0;
#pragma GCC unroll 2
      for (; col + kCols <= count; col += kCols, codes += bytes(kCols)) {
        const float scale = factor(scales, index);
        index += scales.col_stride;
#pragma GCC unroll 4
        for (int at = 0; at < kCols; at += Isa::kLanes) {
          Floats<Isa>::store(values + col + at, raw(codes + bytes(at)) * scale);
        }
      }
      if (col < count) decode_run(codes, count - col, 0, factor(scales, index), values + col);
      Floats<Isa>::store(values + count, Vector{});
    }
    place = ahead;
  }

  /// Codes that share a scale and a zero point. It writes whole vectors.
  static OCTOMOE_INLINE void decode_run(const std::uint8_t* codes, int count, float zero,
                                        float scale, Word* values) {
    const auto vectors = [&]<int kCount>() __attribute__((always_inline)) {
      constexpr int kCols = kCount * Isa::kLanes;
#pragma GCC unroll 1
      for (; count >= kCols; count -= kCols, codes += bytes(kCols), values += kCols) {
#pragma GCC unroll 4
        for (int at = 0; at < kCols; at += Isa::kLanes) {
          Floats<Isa>::store(values + at, decode(codes + bytes(at), zero) * scale);
        }
      }
    };
    vectors.template operator()<4>();
    vectors.template operator()<1>();
    if (count > 0) Floats<Isa>::store(values, decode_part(codes, count, zero) * scale);
  }

  static OCTOMOE_INLINE Vector to_floats(Words words) {
    return __builtin_convertvector(words, Vector);
  }

  static OCTOMOE_INLINE Vector raw(const std::uint8_t* codes) {
    if constexpr (std::is_same_v<F, core::Fp8>) {
      return Isa::from_fp8(codes);
    } else if constexpr (std::is_same_v<F, core::Fp16>) {
      return Isa::from_fp16(codes);
    } else if constexpr (std::is_same_v<F, core::Bf16>) {
      return Floats<Isa>::from_bf16(codes);
    } else if constexpr (std::is_same_v<F, core::Fp32>) {
      return Floats<Isa>::load(codes);
    } else if constexpr (std::is_same_v<F, core::Int8>) {
      return to_floats(Isa::widen(reinterpret_cast<const std::int8_t*>(codes)));
    } else if constexpr (std::is_same_v<F, core::Uint8>) {
      return to_floats(Isa::widen(codes));
    } else if constexpr (std::is_same_v<F, core::Int4>) {
      return to_floats(Isa::nibbles(codes) & 15);
    } else {
      static_assert(std::is_base_of_v<core::E2m1, F>);
      // Read as if normal, the two subnormal codes give 0.5 and 0.75. The second form is their true
      // value, and for every normal code the first is the smaller.
      const Words words = Isa::nibbles(codes);
      const auto normal = core::bit_cast<Vector>(((words & 7) << 22) + (126 << 23));
      const Vector subnormal = 2 * normal - 1;
      return core::bit_cast<Vector>(core::bit_cast<Words>(subnormal < normal ? subnormal : normal) |
                                    (words & 8) << 28);
    }
  }
};

}  // namespace octomoe::cpu
