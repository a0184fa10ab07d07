// What Hopper's GEMM kernel is given.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "cuda/sorted/params.h"

namespace octomoe::cuda::sm90 {

using namespace sorted;

inline constexpr int kMaxNarrowRows = 64;   ///< More rows make a wide tile.
inline constexpr int kMaxDoubledRows = 32;  ///< A stage has room for two steps of so many.
inline constexpr int kMaxStagedRows = 16;   ///< With so many, also for the weights' scales.
inline constexpr int kWarpRows = 8;         ///< Those of one mma.sync.
/// With a8, block scales must be constant over this many weight rows.
inline constexpr int kScaleRows = 64;

/// With a8, the most steps in one work item, all of whose weight scales sit in shared memory.
inline constexpr int kMaxItemSteps = 256;

/// Short tiles share an item until it has this many steps, so that scheduling the next one hides
/// behind it. With channel scales or biases, an item has room for only so many tiles.
inline constexpr int kMinItemSteps = 8;
inline constexpr int kMaxTermTiles = 3;

inline constexpr int kMaxCombineSlots = 512;  ///< In one item.
inline constexpr int kStagePieces = 64;       ///< See combine_item.cuh.
inline constexpr int kPieceBytes = kTileOutputs * sizeof(std::uint16_t);

inline bool has_channel_scales(const core::Matrix& matrix) {
  return matrix.scales.block_cols == core::kWholeAxis &&
         !matrix.scales.constant_over_rows(kScaleRows);
}

/// Whether it may have, in any arithmetic.
inline bool has_output_terms(const core::Matrix& matrix) {
  return has_channel_scales(matrix) || matrix.bias;
}

/// How a combine item is cut into stages: see combine_item.cuh.
struct Units {
  core::Divisor terms;  ///< The slots in each row of the output.
  core::Divisor per_row;
  int per_stage;
  int steps;  ///< Of every item, so that both blocks of a cluster stay at the same stage.
};

/// A matrix's scales, if each row's are consecutive: see staged_scales.cuh. All counts are bytes.
struct ScaleRuns {
  const std::uint8_t* data;  ///< The start of the word that holds the first.
  unsigned first;
  unsigned end;
  unsigned expert_stride;
  unsigned row_stride;
  unsigned size;  ///< Of one scale.
  unsigned row_bytes;
  unsigned stage_bytes;  ///< From one stage's first scale to the next's: whole words, or none.

  [[nodiscard]] OCTOMOE_INLINE unsigned offset(unsigned expert, unsigned row) const {
    return first + expert * expert_stride + row * row_stride;
  }
};

/// A weight matrix, as the GEMM kernel reads it.
struct Operand {
  CUtensorMap map;          ///< [experts, rows, cols].
  CUtensorMap doubled_map;  ///< The same, for two steps at once.
  core::Matrix matrix;
  ScaleRuns scale_runs;  ///< With GemmParams::stages_scales.
  core::Divisor steps;
  /// The rows and columns of zeros that come before the matrix, so that tiles and steps start where
  /// a shard's scale blocks do. Params::layer counts them in its sizes.
  int lead_rows;
  int lead_cols;
  bool channel_scales;  ///< One for each row; they apply after the whole sum.
  bool output_terms;    ///< Whether its outputs have scales or biases of their own.
  bool evicts_early;    ///< Whether L2 may drop a line as soon as it has been read.
};

struct GemmParams : Params {
  Schedule schedule;
  Units units;
  std::array<Operand, 3> operands;  ///< Gate, up and down.
  /// Rows in sorted order. A box is one panel of half a tile.
  CUtensorMap x_map;
  CUtensorMap h_map;
  bool stages_scales;  ///< For tiles of few rows.
};

void gemm_scaled(const Queue& queue, const GemmParams& params);
void gemm_bf16(const Queue& queue, const GemmParams& params);
void gemm_four_bit(const Queue& queue, const GemmParams& params);

}  // namespace octomoe::cuda::sm90
