// Activations and decoded weights as BF16, for AVX-512 with BF16 and VBMI. This is the Math of
// panels.h but for its product, which AMX has a different one of.
//
// Codes become BF16 by looking them up in tables held in registers. A scale that changes along a
// row is built into the table, for one rounding of each weight, so that sums run on across it.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <type_traits>

#include "cpu/avx512/byte_tables.h"
#include "cpu/nvfp4.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/decoders.h"

namespace octomoe::cpu {

template <class Set>
class Bf16Values {
 public:
  using Isa = Set;
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  using Words = Isa::Words;
  static constexpr int kStepCols = 32;

  static constexpr int words(int cols) { return cols / 2; }
  static constexpr int padded_cols(int cols) { return core::round_up(cols, kStepCols); }

  static OCTOMOE_INLINE Vector dot(Vector a, Vector b, Vector c) {
    return _mm512_dpbf16_ps(c, core::bit_cast<__m512bh>(a), core::bit_cast<__m512bh>(b));
  }

  static OCTOMOE_INLINE void encode(const float* values, int count, float scale, Word* out) {
    for (int at = 0; at < count; at += Isa::kLanes) {
      const __m256bh rounded = _mm512_maskz_cvtneps_pbh(0xFFFF, F::load(values + at) * scale);
      std::memcpy(out + words(at), &rounded, sizeof(rounded));
    }
  }

  static void decode(const Columns& columns, Ahead& ahead) {
    const core::Scales& scales = columns.strip.matrix->scales;
    const bool shared = !columns.scaled || scales.block_rows >= kStripRows;
    core::visit_format(columns.strip.matrix->format, [&]<class Codes>(Codes) {
      if constexpr (std::is_same_v<Codes, core::Bf16>) {
        copy(columns, ahead);
      } else if constexpr (Codes::kBits == 8 && Codes::kZero == 0) {
        shared ? decode_bytes<Codes>(columns, ahead) : decode_any<Codes>(columns, ahead);
      } else if constexpr (std::is_same_v<Codes, core::Nvfp4>) {
        const bool whole_blocks = columns.scaled && scales.first_col == 0;
        whole_blocks ? decode_nvfp4(columns, ahead) : decode_any<Codes>(columns, ahead);
      } else if constexpr (Codes::kBits == 4) {
        scales.constant_over_cols(kStepCols) ? decode_nibbles<Codes>(columns, ahead)
                                             : decode_any<Codes>(columns, ahead);
      } else {
        decode_any<Codes>(columns, ahead);
      }
    });
  }

 private:
  static void copy(const Columns& columns, Ahead& place) {
    const int bytes = 2 * (columns.end - columns.begin);
    Ahead ahead = place;
    for (int row = 0; row < columns.strip.rows; ++row) {
      ahead.fetch(columns.row_lines);
      const std::uint8_t* source = columns.strip.row(row) + 2 * columns.begin;
      auto* target = reinterpret_cast<std::uint8_t*>(columns.panel + row * kPanelStride);
      int at = 0;
      for (; at + kLineBytes < bytes; at += kLineBytes) F::store(target + at, F::load(source + at));
      _mm512_storeu_si512(target + at,
                          _mm512_maskz_loadu_epi8(first_bits(bytes - at), source + at));
    }
    place = ahead;
  }

  /// By way of FP32, which serves every format and every grid of scales.
  template <class Codes>
  static void decode_any(const Columns& columns, Ahead& ahead) {
    const int count = columns.end - columns.begin;
    for (int row = 0; row < columns.strip.rows; ++row) {
      ahead.fetch(columns.row_lines);
      alignas(kLineBytes) Word values[2 * kPanelWords + kStepCols];
      Decoder<Isa, Codes>::decode_row(columns, row, values);
      F::store(values + count + Isa::kLanes, Vector{});
      for (int at = 0; at < count; at += kStepCols) {
        F::store(columns.panel + row * kPanelStride + words(at),
                 core::bit_cast<Vector>(narrow(F::load(values + at), F::load(values + at + 16))));
      }
    }
  }

  template <class Codes>
  static void decode_bytes(const Columns& columns, Ahead& place) {
    const Strip& strip = columns.strip;
    const core::Scales& scales = strip.matrix->scales;
    const std::int64_t stride = strip.matrix->row_stride_bytes;
    Ahead ahead = place;
    const int runs = scales.col_block(columns.end - 1) - scales.col_block(columns.begin) + 1;
    for (int first = 0, last = 0; first < strip.rows; first = last) {
      const auto block = [&](int row) { return scales.row_block(strip.first_row + row); };
      for (last = strip.rows; columns.scaled && block(last - 1) != block(first);) --last;
      const std::int64_t index = scales.row_index(strip.expert, strip.first_row + first);
      int spread = 0;
      for_each_run(
          scales, columns.begin, columns.end,
          [&](int begin, int end, std::int64_t offset) __attribute__((always_inline)) {
            const ByteTables<Isa, Codes> tables(
                columns.scaled ? core::load_float(scales.data, scales.dtype, index + offset) : 1);
            const int lines = (columns.row_lines + spread++) / runs;
            const std::int64_t count = end - begin;
            const std::uint8_t* codes = strip.row(first) + begin;
            auto* values = reinterpret_cast<std::uint16_t*>(columns.panel + first * kPanelStride) +
                           (begin - columns.begin);
            const bool pads = end == columns.end && (end - columns.begin) % kStepCols != 0;
            for (int row = first; row < last; ++row, codes += stride, values += 2 * kPanelStride) {
              ahead.fetch(lines);
              std::int64_t at = 0;
              for (; at + 2 * kLineBytes <= count; at += 2 * kLineBytes) {
                tables.decode(_mm512_loadu_si512(codes + at), values + at);
                tables.decode(_mm512_loadu_si512(codes + at + kLineBytes),
                              values + at + kLineBytes);
              }
              for (; at < count; at += kLineBytes) {
                const int left = least(static_cast<int>(count - at), kLineBytes);
                alignas(kLineBytes) std::uint16_t part[kLineBytes];
                tables.decode(_mm512_maskz_loadu_epi8(first_bits(left), codes + at), part);
                F::store(values + at, F::load(part));
                if (left > kStepCols) F::store(values + at + kStepCols, F::load(part + kStepCols));
              }
              if (pads) F::store(values + count, Vector{});
            }
          });
    }
    place = ahead;
  }

  /// A row's scales or zero points for a panel, one for each kStepCols columns.
  struct Groups {
    int first_block;
    int blocks;
    Words block_of_group;

    OCTOMOE_INLINE explicit Groups(const Columns& columns) {
      const core::Scales& scales = columns.strip.matrix->scales;
      first_block = scales.col_block(columns.begin);
      blocks = scales.col_block(columns.end - 1) - first_block + 1;
      block_of_group = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      for (int group = 0; scales.block_cols != kStepCols && group < Isa::kLanes; ++group) {
        block_of_group[group] = scales.col_block(columns.begin + group * kStepCols) - first_block;
      }
    }

    [[nodiscard]] OCTOMOE_INLINE Vector spread(Vector of_blocks) const {
      return _mm512_maskz_permutexvar_ps(0xFFFF, core::bit_cast<__m512i>(block_of_group),
                                         of_blocks);
    }

    [[nodiscard]] OCTOMOE_INLINE Words bytes(const std::uint8_t* first) const {
      return core::bit_cast<Words>(
          _mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_maskz_loadu_epi8(first_bits(blocks), first)));
    }

    [[nodiscard]] OCTOMOE_INLINE Vector scales(const core::Scales& all,
                                               std::int64_t row_index) const {
      const auto* first = static_cast<const std::uint8_t*>(all.data) +
                          (row_index + first_block * all.col_stride) * core::size_bytes(all.dtype);
      const auto mask = static_cast<__mmask16>(first_bits(blocks));
      Vector values = {};
      if (all.col_stride != 1) {
        for (int block = 0; block < blocks; ++block) {
          values[block] = core::load_float(first, all.dtype, block * all.col_stride);
        }
      } else if (all.dtype == DType::e8m0) {
        return spread(F::from_e8m0(bytes(first)));
      } else if (all.dtype == DType::fp32) {
        values = _mm512_maskz_loadu_ps(mask, first);
      } else {
        const __m256i halves = _mm256_maskz_loadu_epi16(mask, first);
        values = all.dtype == DType::fp16
                     ? _mm512_maskz_cvtph_ps(0xFFFF, halves)
                     : F::of_bits(core::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, halves))
                                  << 16);
      }
      // Rounding by addition could carry out of some NaNs' bits.
      return spread(F::magnitude(values) <= INFINITY ? values : F::all(NAN));
    }

    [[nodiscard]] OCTOMOE_INLINE Vector zeros(const Strip& strip, int row, int col) const {
      const core::Matrix& matrix = *strip.matrix;
      const std::uint8_t* first = &matrix.zero_byte(strip.expert, row, col);
      Words codes = {};
      if (matrix.zeros.col_stride == 1) codes = bytes(first);
      for (int block = 0; matrix.zeros.col_stride != 1 && block < blocks; ++block) {
        codes[block] = first[block * matrix.zeros.col_stride];
      }
      codes =
          codes >> static_cast<int>(matrix.zero_shift(row)) & static_cast<int>(matrix.zero_mask());
      return spread(__builtin_convertvector(codes, Vector));
    }
  };

  /// Each kStepCols columns of a row get a table of 16 FP32 values, whose high halves are looked
  /// up.
  template <class Codes>
  static void decode_nibbles(const Columns& columns, Ahead& ahead) {
    const Strip& strip = columns.strip;
    const core::Matrix& matrix = *strip.matrix;
    const Groups groups(columns);
    const bool own_zeros = Codes::kZero != 0 && matrix.zeros.data != nullptr;
    Vector scales[kStripRows];
    Vector zeros[kStripRows];
    for (int r = 0; r < strip.rows; ++r) {
      const int row = strip.first_row + r;
      scales[r] = columns.scaled
                      ? groups.scales(matrix.scales, matrix.scales.row_index(strip.expert, row))
                      : F::all(1);
      if (own_zeros) zeros[r] = groups.zeros(strip, row, columns.begin);
    }
    constexpr Vector kCodes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    // Half of the ties round up, and half down.
    const auto rounded = [](Vector values) __attribute__((always_inline)) {
      return F::bits(values) + (Words{0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1} + 0x7FFF);
    };
    if (own_zeros) {
      look_up(columns, ahead, [&](int r, std::int64_t group) __attribute__((always_inline)) {
        return rounded((kCodes - zeros[r][group]) * scales[r][group]);
      });
      return;
    }
    look_up(columns, ahead, [&](int r, std::int64_t group) __attribute__((always_inline)) {
      constexpr Vector kE2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
      if (Codes::kZero == 0) return F::bits(kE2m1 * scales[r][group]);  // Exact: scales are E8M0.
      return rounded((kCodes - static_cast<float>(Codes::kZero)) * scales[r][group]);
    });
  }

  /// Each kStepCols columns of a row have two blocks, whose ready tables make one vector.
  static void decode_nvfp4(const Columns& columns, Ahead& ahead) {
    constexpr int kCols = core::Nvfp4::kBlockCols;
    const Strip& strip = columns.strip;
    const core::Scales& all = strip.matrix->scales;
    const int blocks = core::ceil_div(columns.end - columns.begin, kCols);
    // A row's last step may lack its second block, so the scales are copied beside zeros.
    std::uint8_t scales[kStripRows][2 * kPanelWords / kCols];
    static_assert(sizeof(scales[0]) == sizeof(__m256i));
    for (int r = 0; r < strip.rows; ++r) {
      const std::uint8_t* first = static_cast<const std::uint8_t*>(all.data) +
                                  all.index(strip.expert, strip.first_row + r, columns.begin);
      const bool dense = all.col_stride == 1;
      _mm256_storeu_epi8(scales[r], _mm256_maskz_loadu_epi8(dense ? first_bits(blocks) : 0, first));
      for (int block = 0; !dense && block < blocks; ++block) {
        scales[r][block] = first[block * all.col_stride];
      }
    }
    look_up<true>(columns, ahead, [&](int r, std::int64_t group) __attribute__((always_inline)) {
      const __m256i first = _mm256_loadu_epi16(kNvfp4.products[scales[r][2 * group]]);
      const __m256i second = _mm256_loadu_epi16(kNvfp4.products[scales[r][2 * group + 1]]);
      return core::bit_cast<Words>(
          _mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(first), second, 1));
    });
  }

  /// A table is 16 FP32 values, or with kTwoBlocks, 16 BF16 values for each half of the columns.
  template <bool kTwoBlocks = false, class Table>
  static OCTOMOE_INLINE void look_up(const Columns& columns, Ahead& place, Table table_for) {
    // Each byte goes to the high half of two 16-bit lanes, whose shifts leave its nibbles. For
    // FP32 values those are doubled and made odd, to reach the high halves.
    static constexpr auto kBytes =
        table<std::uint16_t>([](int lane) { return lane / 2 << 8U | 0x80; });
    static constexpr auto kHalves = table<std::uint16_t>([](int lane) { return lane & 16; });
    const __m512i bytes = _mm512_loadu_si512(&kBytes);
    const __m512i halves = _mm512_loadu_si512(&kHalves);
    const auto decode = [&](__m128i codes, Words values,
                            __mmask32 mask) __attribute__((always_inline)) {
      const __m512i spread =
          _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, codes), bytes);
      const __m512i shifted =
          _mm512_srlv_epi16(spread, _mm512_set1_epi32(kTwoBlocks ? 12 << 16 | 8 : 11 << 16 | 7));
      const __m512i index =
          kTwoBlocks ? (shifted & _mm512_set1_epi16(15)) | halves : shifted | _mm512_set1_epi16(1);
      return _mm512_maskz_permutexvar_epi16(mask, index, core::bit_cast<__m512i>(values));
    };
    const std::int64_t whole = (columns.end - columns.begin) / kStepCols;
    const int rest = (columns.end - columns.begin) % kStepCols;
    const int rows = columns.strip.rows;
    const int lines = columns.row_lines;
    const std::int64_t stride = columns.strip.matrix->row_stride_bytes;
    const std::uint8_t* codes = columns.strip.row(0) + columns.begin / 2;
    Word* values = columns.panel;
    Ahead ahead = place;
    for (int row = 0; row < rows; ++row, codes += stride, values += kPanelStride) {
      ahead.fetch(lines);
#pragma GCC unroll 4
      for (std::int64_t group = 0; group < whole; ++group) {
        _mm512_storeu_si512(values + group * kLineWords,
                            decode(_mm_loadu_epi8(codes + group * 16), table_for(row, group), ~0U));
      }
      if (rest == 0) continue;
      _mm512_storeu_si512(values + whole * kLineWords,
                          decode(_mm_maskz_loadu_epi8(first_bits(rest / 2), codes + whole * 16),
                                 table_for(row, whole), first_bits(rest)));
    }
    place = ahead;
  }
};

}  // namespace octomoe::cpu
