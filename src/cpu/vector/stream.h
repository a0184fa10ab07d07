// The FP32 product for very few inputs. Memory is the limit, so weights are decoded in registers as
// they stream past, and each sum is a dot product along a row.
//
// Beside what floats.h names, the Isa has
//   kMostStreamed, kStreamInputs    up to this many inputs stream, and this many in one pass
//   kStreamRows[inputs - 1]         the rows that they take at once: 1, 2 or 4
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/engine.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/decoders.h"
#include "cpu/vector/passes.h"

namespace octomoe::cpu {

template <class Isa>
class Stream {
 public:
  static void multiply(const Tile& tile, const Word* const* inputs, int count, Upcoming& upcoming,
                       float* sums) {
    in_passes(tile, count, Isa::kStreamInputs, upcoming, [&](int first, int some, Upcoming& after) {
      float* own = sums + first * kSumStride;
      for_each_strip(tile, after, [&](const Strip& strip, const Strip& next) {
        core::visit_format(strip.matrix->format, [&]<class F>(F) {
          stream<F, Isa::kStreamInputs>(strip, next, inputs + first, some, own);
        });
        own += kStripRows;
      });
    });
  }

 private:
  using Vector = Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;

  template <class F, int kInputs>
  static void stream(const Strip& strip, const Strip& next, const Word* const* inputs, int count,
                     float* sums) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return stream<F, kInputs - 1>(strip, next, inputs, count, sums);
    }
    constexpr int kRows = Isa::kStreamRows[kInputs - 1];
    const RowsAhead<kRows> ahead(strip, next, Decoder<Isa, F>::bytes(strip.matrix->cols));
    for (int row = 0; row < strip.rows; row += kRows) {
      stream_rows<F, kRows, kInputs>(strip, row, ahead, inputs, sums);
    }
  }

  /// Past the strip's last row it repeats that row; the sums have room for the surplus.
  template <class F, int kRows, int kInputs>
  static void stream_rows(const Strip& strip, int first, const RowsAhead<kRows> ahead,
                          const Word* const* inputs, float* sums) {
    const core::Matrix& matrix = *strip.matrix;
    using Codes = Decoder<Isa, F>;
    constexpr int kLineCols = kLineBytes * 8 / F::kBits;
    int rows[kRows];
    const std::uint8_t* codes[kRows];
    std::int64_t scale_index[kRows];
    for (int r = 0; r < kRows; ++r) {
      rows[r] = strip.first_row + least(first + r, strip.rows - 1);
      codes[r] = matrix.row(strip.expert, rows[r]);
      scale_index[r] = matrix.scales.row_index(strip.expert, rows[r]);
    }
    const std::uintptr_t lead = ahead.of(first);

    Vector totals[kInputs][4] = {};
    for_each_run(matrix.scales, 0, matrix.cols, [&](int col, int end, std::int64_t scale_offset) {
      Vector partial[kInputs][kRows] = {};
      float zeros[kRows];
      for (int r = 0; r < kRows; ++r) zeros[r] = matrix.zero<F>(strip.expert, rows[r], col);
      const auto add = [&](int at, auto decode) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Vector weights = decode(codes[r] + Codes::bytes(at), zeros[r]);
#pragma GCC unroll 8
          for (int i = 0; i < kInputs; ++i) {
            partial[i][r] =
                Isa::multiply_add(weights, Floats<Isa>::load(inputs[i] + at), partial[i][r]);
          }
        }
      };
      const auto whole = [](const std::uint8_t* from, float zero) {
        return Codes::decode(from, zero);
      };
      for (; col + kLineCols <= end; col += kLineCols) {
        ahead.fetch(lead, Codes::bytes(col));
#pragma GCC unroll 8
        for (int lane = 0; lane < kLineCols; lane += kLanes) add(col + lane, whole);
      }
      if (col < end && col % kLineCols == 0) ahead.fetch(lead, Codes::bytes(col));
      for (; col + kLanes <= end; col += kLanes) add(col, whole);
      if (col < end) {
        add(col, [&](const std::uint8_t* from, float zero) {
          return Codes::decode_part(from, end - col, zero);
        });
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const Vector scale = Codes::factor(matrix.scales, scale_index[r] + scale_offset) - Vector{};
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i)
          totals[i][r] = Isa::multiply_add(partial[i][r], scale, totals[i][r]);
      }
    });
    for (int i = 0; i < kInputs; ++i) {
      const Float4 four = Isa::sum_each(totals[i][0], totals[i][1], totals[i][2], totals[i][3]);
      std::memcpy(sums + i * kSumStride + first, &four, kRows * sizeof(float));
    }
  }
};

}  // namespace octomoe::cpu
