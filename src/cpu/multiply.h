// The tile product, written once for every instruction set. Activations and sums are FP32.
//
// Weights stay row-major, so every sum is a dot product along a row. With few inputs, memory is the
// limit, and weights are decoded in registers as they stream past. With more, arithmetic is, and
// they are decoded once into a panel that all the inputs then use.
//
// Beside what decoders.h needs, an Isa has
//   kStreamInputs                   up to this many inputs stream
//   kStreamRows[inputs - 1]         the rows that they take at once: 1, 2 or 4
//   kPanelInputs                    the inputs that take four rows of a panel at once
//   multiply_add(a, b, c)           a * b + c
//   sum_each(a, b, c, d)            the four sums of their lanes
// Each ISA's file instantiates this with a type of its own, so that none shares code with another.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/layer.h"
#include "cpu/decoders.h"
#include "cpu/isa.h"

namespace octomoe::cpu {

using Float4 = float __attribute__((vector_size(16)));

template <class Isa>
class Multiplier {
 public:
  static void multiply(const Tile& tile, TileSums& sums) {
    core::visit_format(tile.matrix->format, [&]<class F>(F) {
      if (tile.input_count <= Isa::kStreamInputs && !tile.batch_invariant) {
        stream<F, Isa::kStreamInputs>(tile, sums);
      } else {
        use_panels(tile, decode_row<F>, sums);
      }
    });
  }

 private:
  using Vector = Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kLineBytes = 64;

  /// How far the prefetches run ahead of the rows being read.
  static constexpr int kPrefetchBytes = 4096;

  /// A panel stays in L2, and the inputs' part of it in L1. The padding also keeps its rows out of
  /// each other's cache sets.
  static constexpr int kPanelCols = 1024;
  using Panel = float[kMaxTileRows][kPanelCols + kInputPadding];

  static int least(int a, int b) { return a < b ? a : b; }

  static OCTOMOE_INLINE Vector load(const float* values) {
    Vector vector;
    std::memcpy(&vector, values, sizeof(vector));
    return vector;
  }

  /// Calls visit(begin, end, scale offset) for each run of columns that shares a scale.
  template <class Visit>
  static OCTOMOE_INLINE void for_each_run(const core::Scales& scales, int begin, int end,
                                          Visit visit) {
    for (int block = scales.col_block(begin); begin < end; ++block) {
      const int run_end = least(end, (block + 1) * scales.block_cols - scales.first_col);
      visit(begin, run_end, block * scales.col_stride);
      begin = run_end;
    }
  }

  template <class F>
  static OCTOMOE_INLINE float scale_at(const core::Scales& scales, std::int64_t index) {
    if constexpr (!F::kScaled) return 1;
    return core::load_float(scales.data, scales.dtype, index) * Decoder<Isa, F>::kFactor;
  }

  /// Where the tile's row `row` starts. Past its last row come those of the upcoming tile.
  static std::uintptr_t address_of(const Tile& tile, int row) {
    const bool own = row < tile.rows;
    const std::uint8_t* first = own ? tile.matrix->row(tile.expert, tile.first_row) : tile.upcoming;
    return reinterpret_cast<std::uintptr_t>(first) +
           (own ? row : row - tile.rows) * tile.matrix->row_stride_bytes;
  }

  static OCTOMOE_INLINE void prefetch(std::uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weights, as a pointer may not.
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  template <class F, int kInputs>
  static void stream(const Tile& tile, TileSums& sums) {
    if constexpr (kInputs > 1) {
      if (tile.input_count < kInputs) return stream<F, kInputs - 1>(tile, sums);
    }
    constexpr int kRows = Isa::kStreamRows[kInputs - 1];
    const int lead =
        least(tile.rows,
              kRows * (1 + kPrefetchBytes / (kRows * Decoder<Isa, F>::bytes(tile.matrix->cols))));
    for (int row = 0; row < tile.rows; row += kRows) {
      stream_rows<F, kRows, kInputs>(tile, row, address_of(tile, row + lead), sums);
    }
  }

  /// Past the tile's last row it repeats that row; the sums have room for the surplus.
  template <class F, int kRows, int kInputs>
  static void stream_rows(const Tile& tile, int first, std::uintptr_t ahead, TileSums& sums) {
    const core::Matrix& matrix = *tile.matrix;
    using Codes = Decoder<Isa, F>;
    constexpr int kLineCols = kLineBytes * 8 / F::kBits;
    int rows[kRows];
    const std::uint8_t* codes[kRows];
    std::int64_t scale_index[kRows];
    for (int r = 0; r < kRows; ++r) {
      rows[r] = tile.first_row + least(first + r, tile.rows - 1);
      codes[r] = matrix.row(tile.expert, rows[r]);
      scale_index[r] = matrix.scales.row_index(tile.expert, rows[r]);
    }
    // Memory is fastest when asked in address order, which is possible when the rows have no gaps.
    const bool dense = matrix.row_stride_bytes == Codes::bytes(matrix.cols);
    const std::int64_t ahead_row_step = dense ? kLineBytes : matrix.row_stride_bytes;
    const std::int64_t ahead_col_step = dense ? kRows : 1;

    Vector totals[kInputs][4] = {};
    for_each_run(matrix.scales, 0, matrix.cols, [&](int col, int end, std::int64_t scale_offset) {
      Vector partial[kInputs][kRows] = {};
      float zeros[kRows];
      for (int r = 0; r < kRows; ++r) zeros[r] = matrix.zero<F>(tile.expert, rows[r], col);
      const auto add = [&](int at, auto decode) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Vector weights = decode(codes[r] + Codes::bytes(at), zeros[r]);
#pragma GCC unroll 8
          for (int i = 0; i < kInputs; ++i) {
            partial[i][r] = Isa::multiply_add(weights, load(tile.inputs[i] + at), partial[i][r]);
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
        const Vector scale = scale_at<F>(matrix.scales, scale_index[r] + scale_offset) - Vector{};
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i)
          totals[i][r] = Isa::multiply_add(partial[i][r], scale, totals[i][r]);
      }
    });
    for (int i = 0; i < kInputs; ++i) {
      const Float4 four = Isa::sum_each(totals[i][0], totals[i][1], totals[i][2], totals[i][3]);
      std::memcpy(&sums[i][first], &four, kRows * sizeof(float));
    }
  }

  static void use_panels(const Tile& tile, void (*decode)(const Tile&, int, int, int, float*),
                         TileSums& sums) {
    alignas(kLineBytes) Panel panel;
    std::memset(sums, 0, tile.input_count * sizeof(sums[0]));
    for (int begin = 0; begin < tile.matrix->cols; begin += kPanelCols) {
      const int end = least(begin + kPanelCols, tile.matrix->cols);
      for (int row = 0; row < core::round_up(tile.rows, 4); ++row) {
        decode(tile, least(row, tile.rows - 1), begin, end, panel[row]);
      }
      for (int input = 0; input < tile.input_count; input += Isa::kPanelInputs) {
        add_panel<Isa::kPanelInputs>(tile, panel, input, begin, end, sums);
      }
    }
  }

  /// Writes the scaled weights of columns [begin, end), and then zeros up to a whole vector.
  template <class F>
  static void decode_row(const Tile& tile, int row, int begin, int end, float* values) {
    using Codes = Decoder<Isa, F>;
    const core::Matrix& matrix = *tile.matrix;
    const std::uint8_t* codes = matrix.row(tile.expert, tile.first_row + row);
    const std::int64_t scale_index = matrix.scales.row_index(tile.expert, tile.first_row + row);
    const std::uintptr_t ahead = address_of(tile, row + kPrefetchBytes / kPanelCols);
    const auto store = [&](int col, Vector vector) {
      std::memcpy(values + (col - begin), &vector, sizeof(vector));
    };
    for_each_run(matrix.scales, begin, end, [&](int col, int run_end, std::int64_t scale_offset) {
      const float scale = scale_at<F>(matrix.scales, scale_index + scale_offset);
      const float zero = matrix.zero<F>(tile.expert, tile.first_row + row, col);
      for (int line = Codes::bytes(col); line < Codes::bytes(run_end); line += kLineBytes) {
        prefetch(ahead + line);
      }
      for (; col + kLanes <= run_end; col += kLanes) {
        store(col, Codes::decode(codes + Codes::bytes(col), zero) * scale);
      }
      if (col < run_end) {
        store(col, Codes::decode_part(codes + Codes::bytes(col), run_end - col, zero) * scale);
      }
    });
    store(end, Vector{});
  }

  template <int kInputs>
  static void add_panel(const Tile& tile, const Panel& panel, int first_input, int begin, int end,
                        TileSums& sums) {
    if constexpr (kInputs > 1) {
      if (tile.input_count - first_input < kInputs) {
        return add_panel<kInputs - 1>(tile, panel, first_input, begin, end, sums);
      }
    }
    const float* const* inputs = tile.inputs + first_input;
    for (int row = 0; row < tile.rows; row += 4) {
      Vector partial[kInputs][4] = {};
      for (std::int64_t col = begin; col < end; col += kLanes) {
        Vector values[kInputs];
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) values[i] = load(inputs[i] + col);
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) {
          const Vector weights = load(&panel[row + r][col - begin]);
#pragma GCC unroll 8
          for (int i = 0; i < kInputs; ++i)
            partial[i][r] = Isa::multiply_add(weights, values[i], partial[i][r]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
        Float4 four;
        std::memcpy(&four, &sums[first_input + i][row], sizeof(four));
        four += Isa::sum_each(partial[i][0], partial[i][1], partial[i][2], partial[i][3]);
        std::memcpy(&sums[first_input + i][row], &four, sizeof(four));
      }
    }
  }
};

}  // namespace octomoe::cpu
