// How the scales of four-bit weights come into a stage. Those that a weight row needs for it are a
// run of consecutive bytes. The loaders copy the aligned 8-byte words that hold the run into the
// row's room, so a lane finds its scale at the same place in every stage. Past the row's end come
// zeros. Zero points come in the same way.
//
// Scales that make no such runs are gathered one by one, as if there were one for each 32 columns.
#pragma once

#include <array>
#include <cstdint>

#include "core/layer.h"

namespace octomoe::cuda {

inline constexpr unsigned kRunWordBytes = 8;
inline constexpr unsigned kMaxRoomBytes = 32;

/// Where a matrix's scales or zero points lie. Offsets are in bytes.
struct Runs {
  const std::uint8_t* data;  ///< The start of the word that holds the first.
  unsigned first;
  unsigned end;
  unsigned expert_stride;
  unsigned row_stride;
  unsigned first_row;
  unsigned row_step;
  unsigned row_shift;  ///< 1 if two rows share each byte.
  unsigned row_bytes;
  int cols;            ///< That a row's values would cover, if the matrix went on.
  unsigned size;       ///< Of one value, or 0 if there are none.
  unsigned col_shift;  ///< 2^col_shift columns share a value.
  unsigned first_col;  ///< Where column 0 lies in its block.

  /// The low bits that any row's offset may have.
  [[nodiscard]] OCTOMOE_INLINE unsigned leads() const { return first | expert_stride | row_stride; }
  /// Of a row, from `data`.
  [[nodiscard]] OCTOMOE_INLINE unsigned offset(unsigned expert, unsigned row) const {
    return first + expert * expert_stride +
           ((first_row + row * row_step) >> row_shift) * row_stride;
  }
  /// The bits before a row's values in their bytes.
  [[nodiscard]] OCTOMOE_INLINE unsigned shift(unsigned row) const {
    return ((first_row + row * row_step) & row_shift) * 4;
  }
  /// Of a column's value, from its row's first.
  [[nodiscard]] OCTOMOE_INLINE unsigned column(unsigned col) const {
    return ((first_col + col) >> col_shift) * size;
  }
};

struct MatrixRuns {
  Runs scales;
  Runs zeros;
  bool gathered;
};

/// Of gate, up and down. The first two have theirs at the same places in a step.
using LayerRuns = std::array<MatrixRuns, 3>;

/// Each row of four-bit weights must have its own scales, which change only at multiples of 32
/// columns. Other weights have no runs.
LayerRuns find_runs(const core::Layer& layer);

/// The room for the longest run of a stage of `cols` columns, wherever it starts in its word: a
/// power of two, or 0 if there are no values.
unsigned room_bytes(const Runs& runs, int cols);

}  // namespace octomoe::cuda
