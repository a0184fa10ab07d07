// The FP32 product for very few inputs. Memory is the limit, so weights are decoded in registers as
// they stream past, and each sum is a dot product along a row.
//
// Beside what floats.h names, the Isa has
//   kStreamInputs                   up to this many inputs stream
//   kStreamRows[inputs - 1]         the rows that they take at once: 1, 2 or 4
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/engine.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/decoders.h"

namespace octomoe::cpu {

template <class Isa>
class Stream {
 public:
  static void multiply(const Tile& tile, const Word* const* inputs, int count, Upcoming& upcoming,
                       float* sums) {
    for (int index = 0; index < tile.strips(); ++index, sums += kStripRows) {
      const Strip strip = tile.strip(index);
      const Strip next = index + 1 < tile.strips() ? tile.strip(index + 1) : upcoming.tile().strip(0);
      core::visit_format(strip.matrix->format, [&]<class F>(F) {
        stream<F, Isa::kStreamInputs>(strip, next.rows > 0 ? next : strip, inputs, count, sums);
      });
    }
  }

 private:
  using Vector = Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;

  /// How far the prefetches run ahead of the rows being read.
  static constexpr int kPrefetchBytes = 4096;

  template <class F, int kInputs>
  static void stream(const Strip& strip, const Strip& next, const Word* const* inputs, int count,
                     float* sums) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return stream<F, kInputs - 1>(strip, next, inputs, count, sums);
    }
    constexpr int kRows = Isa::kStreamRows[kInputs - 1];
    const int row_bytes = Decoder<Isa, F>::bytes(strip.matrix->cols);
    const int lead = least(strip.rows, kRows * (1 + kPrefetchBytes / (kRows * row_bytes)));
    for (int row = 0; row < strip.rows; row += kRows) {
      const bool own = row + lead < strip.rows;
      const Strip& ahead = own ? strip : next;
      stream_rows<F, kRows, kInputs>(
          strip, row,
          reinterpret_cast<std::uintptr_t>(ahead.row(0)) +
              (row + lead - (own ? 0 : strip.rows)) * ahead.matrix->row_stride_bytes,
          inputs, sums);
    }
  }

  /// Past the strip's last row it repeats that row; the sums have room for the surplus.
  template <class F, int kRows, int kInputs>
  static void stream_rows(const Strip& strip, int first, std::uintptr_t ahead, const Word* const* inputs, float* sums) {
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
    // Memory is fastest when asked in address order, which is possible when the rows have no gaps.
    const bool dense = matrix.row_stride_bytes == Codes::bytes(matrix.cols);
    const std::int64_t ahead_row_step = dense ? kLineBytes : matrix.row_stride_bytes;
    const std::int64_t ahead_col_step = dense ? kRows : 1;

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
            partial[i][r] = Isa::multiply_add(weights, Floats<Isa>::load(inputs[i] + at), partial[i][r]);
          }
        }
      };
      const auto whole = [](const std::uint8_t* from, float zero) {
        return Codes::decode(from, zero);
      };
      const auto look_ahead = [&] {
        for (int r = 0; r < kRows; ++r) {
          prefetch(ahead + r * ahead_row_step + Codes::bytes(col) * ahead_col_step);
        }
      };
      for (; col + kLineCols <= end; col += kLineCols) {
        look_ahead();
#pragma GCC unroll 8
        for (int lane = 0; lane < kLineCols; lane += kLanes) add(col + lane, whole);
      }
      if (col < end && col % kLineCols == 0) look_ahead();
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
