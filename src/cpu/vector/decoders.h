// Each format's codes as FP32, exactly.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/formats/table.h"
#include "cpu/engine.h"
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
    return core::load_float(scales.data, scales.dtype, index) * kFactor;
  }

  /// Writes one row's FP32 values, and then a vector of zeros.
  static OCTOMOE_INLINE void decode_row(const Columns& columns, int index, Word* values) {
    const core::Matrix& matrix = *columns.strip.matrix;
    const int expert = columns.strip.expert;
    const int row = columns.strip.first_row + index;
    const std::uint8_t* codes = columns.strip.row(index);
    const std::int64_t scale_index = matrix.scales.row_index(expert, row);
    const auto store = [values, first = columns.begin](int col, Vector vector) {
      Floats<Isa>::store(values + (col - first), vector);
    };
    for_each_run(matrix.scales, columns.begin, columns.end,
                 [&](int col, int end, std::int64_t offset) {
                   const float scale =
                       columns.scaled ? factor(matrix.scales, scale_index + offset) : kFactor;
                   const float zero = matrix.zero<F>(expert, row, col);
#pragma GCC unroll 2
                   for (; col + Isa::kLanes <= end; col += Isa::kLanes) {
                     store(col, decode(codes + bytes(col), zero) * scale);
                   }
                   if (col < end)
                     store(col, decode_part(codes + bytes(col), end - col, zero) * scale);
                 });
    store(columns.end, Vector{});
  }

 private:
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
      static_assert(std::is_same_v<F, core::Mxfp4>);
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
