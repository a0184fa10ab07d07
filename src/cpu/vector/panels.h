// A tile's product, written once for every arithmetic.
//
// Weights stay row-major and in their own format. A block of two strips is decoded into a panel in
// L1, some columns at a time, and all the inputs then use it. Decoding and multiplying each
// prefetch about half of the next block, so that memory is never idle.
//
// A Math has
//   Isa                                 see floats.h
//   words(cols), padded_cols(cols)      what activations take, and the columns that they pad to
//   encode(values, count, scale, out)   FP32 values, times `scale`, as words
//   panel_cols(inputs, bits)            how much of a row of such codes to decode at once
//   decode(columns, ahead)              fills a strip's part of the panel, and pads it with zeros
//   multiply(product, ahead)            adds the panel's part to the sums
#pragma once

#include <cstdint>

#include "cpu/engine.h"
#include "cpu/vector/ahead.h"
#include "cpu/vector/decoders.h"
#include "cpu/vector/floats.h"
#include "cpu/vector/lanes.h"

namespace octomoe::cpu {

/// One panel times the same columns of every input.
///
/// With inputs in lanes, each square of the sums is transposed: it has a line for each weight row,
/// and a lane for each input.
struct Product {
  const Word* panel;
  int cols;
  Inputs inputs;
  const Word* const* rows;  ///< Unless the inputs are in lanes.
  int first_word;           ///< In the inputs.
  float* sums;
  bool first;   ///< Whether the sums start from zero.
  bool opens;   ///< Whether the last call had other sums.
  bool closes;  ///< Whether the next call will.
  int lines;    ///< To prefetch meanwhile.
};

template <class Math>
class Panels {
  using Isa = Math::Isa;
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;

 public:
  static void multiply(const Tile& tile, const Inputs& inputs, const Word* const* rows,
                       Upcoming& upcoming, Scratch& scratch) {
    const int cols = tile.matrix->cols;
    const bool arranges = inputs.in_lanes && inputs.data == nullptr;
    const int span = arranges ? span_cols(cols, inputs.count) : cols;
    Product product = {};
    product.inputs =
        arranges ? Inputs{scratch.arranged, Math::words(span), inputs.count, true} : inputs;
    product.rows = rows;

    for (int begin = 0; begin < cols; begin += span) {
      const int end = least(begin + span, cols);
      for (int first = 0; arranges && first < inputs.count; first += kLanes) {
        Bundle<Isa>(product.inputs, first, 0)
            .fill(rows + first, Math::words(begin), Math::words(Math::padded_cols(end - begin)),
                  least(kLanes, inputs.count - first - kLanes));
      }
      for (int strip = 0; strip < tile.strips(); strip += 2) {
        const Runs next = strip + 2 < tile.strips() ? Runs(tile, strip + 2, begin, end)
                          : end < cols ? Runs(tile, 0, end, least(end + span, cols))
                                       : first_block(upcoming.tile(), span < cols ? span : 0);
        product.sums = scratch.sums + strip * kStripRows;
        multiply_block(tile, strip, begin, end, next, product, scratch.panel);
        for (int half = 0; end == cols && half < 2; ++half) {
          finish(tile.strip(strip + half), inputs, product.sums + half * kStripRows);
        }
      }
    }
  }

 private:
  /// The columns of the inputs that are put in lanes at once: equal parts that fit the scratch.
  static int span_cols(int cols, int inputs) {
    constexpr int kBlock = core::kActivationBlock;
    const int blocks = core::ceil_div(cols, kBlock);
    const int most = (kArrangedWords / inputs - kLineWords) / Math::words(kBlock);
    return core::ceil_div(blocks, core::ceil_div(blocks, most)) * kBlock;
  }

  /// The next tile probably has as many inputs, and so the same span if it has as many columns.
  static OCTOMOE_INLINE Runs first_block(const Tile& tile, int span) {
    const int cols = tile.rows > 0 ? tile.matrix->cols : 0;
    return {tile, 0, 0, span > 0 ? least(span, cols) : cols};
  }

  static OCTOMOE_INLINE void multiply_block(const Tile& tile, int first_strip, int begin, int end,
                                            const Runs& next, Product& product, Word* panel) {
    const int step = Math::panel_cols(product.inputs, core::facts_of(tile.matrix->format).bits);
    const int share = core::ceil_div(next.lines(), core::ceil_div(end - begin, step));
    const int row_lines = (share / 2 + kBlockRows / 2) / kBlockRows;
    Ahead ahead = next.start();
    product.panel = panel;
    product.lines = share - row_lines * kBlockRows;
    for (int col = begin; col < end; col += step) {
      const int stop = least(col + step, end);
      for (int half = 0; half < 2; ++half) {
        const Strip strip = tile.strip(first_strip + half);
        if (strip.rows == 0) continue;
        Math::decode({strip, col, stop, !has_row_scales(*strip.matrix), row_lines,
                      panel + half * kStripRows * kPanelStride},
                     ahead);
      }
      product.cols = stop - col;
      product.first_word = Math::words(col - begin);
      product.first = col == 0;
      product.opens = col == begin;
      product.closes = stop == end;
      Math::multiply(product, ahead);
    }
  }

  /// Whether one scale serves a whole row. It then multiplies the sum, and not the weights.
  static OCTOMOE_INLINE bool has_row_scales(const core::Matrix& matrix) {
    return matrix.scales.col_block(matrix.cols - 1) == 0;
  }

  static void finish(const Strip& strip, const Inputs& inputs, float* sums) {
    if (strip.rows == 0) return;
    for (int first = 0; inputs.in_lanes && first < inputs.count; first += kLanes) {
      for (int row = 0; row < kStripRows; row += kLanes) {
        transpose(sums + first * kSumStride + row, inputs.count - first);
      }
    }
    const core::Scales& scales = strip.matrix->scales;
    if (scales.data == nullptr || !has_row_scales(*strip.matrix)) return;
    alignas(kLineBytes) float factors[kStripRows] = {};
    read_row_scales<Isa>(strip, 0, factors);
    for (int input = 0; input < inputs.count; ++input, sums += kSumStride) {
      for (int row = 0; row < kStripRows; row += kLanes) {
        F::store(sums + row, F::load(sums + row) * F::load(factors + row));
      }
    }
  }

  static OCTOMOE_INLINE void transpose(float* sums, int inputs) {
    Vector square[kLanes];
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = F::load(sums + row * kSumStride);
    // The compiler drops the shuffles for lines that are not stored.
    const auto keep = [&]<int kLines>() __attribute__((always_inline)) {
      F::transpose(square);
#pragma GCC unroll 16
      for (int row = 0; row < kLines; ++row) F::store(sums + row * kSumStride, square[row]);
    };
    if (inputs <= 2) return keep.template operator()<2>();
    keep.template operator()<kLanes>();
  }
};

}  // namespace octomoe::cpu
