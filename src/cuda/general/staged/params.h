// What the staged GEMM is given: see gemm.cuh.
#pragma once

#include <array>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/ops/tile_list.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::general::staged {

struct Params {
  std::array<core::Matrix, 2> halves;  ///< Gate and up if `gated`, and otherwise one matrix twice.
  bool gated = false;
  bool down = false;
  core::LayerActivation activation;
  core::Batch batch;
  const int* order =
      nullptr;  ///< The slots by expert, each expert's filled up with -1 to whole tiles.
  TileList tiles;
  int tile_rows = 0;
  // Both are BF16, with aligned rows that are padded with zeros to a multiple of 128 columns.
  core::Array source;
  core::Array target;
  core::Divisor slots_per_row;  ///< Of the source.
  /// Whether each eight columns of the target lie as down's four-bit codes pair them: 0, 4, 1, 5...
  bool interleaves = false;
  // The launch fills in the rest.
  core::Divisor columns;  ///< The tiles of weights.
  int steps = 0;
  int stage_bytes = 0;
  int depth = 0;
};

/// Launches the GEMM for weights of format F, and at most `tiles` tiles of rows. Each is in
/// cuda/instances/sm80/.
template <class F>
void gemm(const Queue& queue, Params params, int tiles);

}  // namespace octomoe::cuda::general::staged
