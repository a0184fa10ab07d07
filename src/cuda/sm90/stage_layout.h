// Where things lie in a stage of four-bit weights. What the scales need decides how many rows fit.
//
//   | weights | panels of activations | ... | rooms for zero points | rooms for scales |
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/formats/scale_runs.h"
#include "cuda/sm90/shape.h"

namespace octomoe::cuda::sm90 {

struct Rooms {
  unsigned start;  ///< Within the stage.
  unsigned bytes;  ///< Of each: a power of two, or 0.
};

/// A stage of one step or of two.
struct StageLayout {
  int rows;  ///< The most that there is space for, which may be none.
  Rooms scales;
  Rooms zeros;
};

struct RingLayout {
  int stages;
  int stage_bytes;
  StageLayout single;
  StageLayout doubled;  ///< An item that fits it has two steps in each stage.

  [[nodiscard]] int tile_rows() const { return std::max(single.rows, doubled.rows); }
};

/// How a loader warp copies a matrix's runs into their rooms: see run_loader.cuh.
struct RunCopy {
  Rooms rooms;
  unsigned stride;      ///< Between rows that are eight apart.
  unsigned lane_shift;  ///< A row takes 1, 2 or 4 lanes, and a warp as many turns.
  bool wide;            ///< Whether a run is 16 aligned bytes, which one lane takes.
  /// Whole words may be copied up to this column, from tiles of rows that start at up to this
  /// offset.
  int whole_cols;
  int whole_offset;
};

RunCopy plan_copy(const Runs& runs, Rooms rooms, int steps);

/// No ring has lower tiles.
inline constexpr int kLeastTileRows = 32;

/// Takes fewer and larger stages if the typical expert's rows then get two steps in each. With
/// `alike`, all items get the same number of steps.
RingLayout lay_out_ring(const LayerRuns& runs, Arithmetic arithmetic, std::int64_t expert_rows,
                        bool alike);

}  // namespace octomoe::cuda::sm90
