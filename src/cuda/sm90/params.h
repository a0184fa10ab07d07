// What the kernels of the wgmma pipeline hand to each other.
//
//   prepare  stages x, sorts the slots by expert, and cuts each expert's rows into tiles
//   gemm     gate/up, activation and down, for every tile; it also combines all
//            bands of outputs but the last
//   combine  adds each token's partial results in the order of its ids
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/batch.h"
#include "core/layer.h"
#include "core/sorting.h"
#include "cuda/runtime.h"
#include "cuda/sm90/arithmetic.h"
#include "cuda/sm90/order.h"

namespace octomoe::cuda::sm90 {

inline constexpr int kTileRows = 128;       ///< Sorted rows in a tile, at most.
inline constexpr int kMaxNarrowRows = 64;   ///< More rows make a wide tile.
inline constexpr int kMaxDoubledRows = 32;  ///< A stage has room for two steps of so many.
inline constexpr int kMaxStagedRows = 16;   ///< With so many, also for the weights' scales.
inline constexpr int kWarpRows = 8;         ///< Those of one mma.sync.
inline constexpr int kHalfOutputs = 128;    ///< Weight rows in each half of a tile.
inline constexpr int kTileOutputs = 2 * kHalfOutputs;
inline constexpr int kStepCols = core::kActivationBlock;  ///< At most.
inline constexpr int kPanelBytes = 128;                   ///< Of each row.

/// With a8, block scales must be constant over this many weight rows.
inline constexpr int kScaleRows = 64;

/// With a8, the most steps in one work item, all of whose weight scales sit in shared memory.
inline constexpr int kMaxItemSteps = 256;

/// Short tiles share an item until it has this many steps, so that scheduling the next one hides
/// behind it. With channel scales or biases, an item has room for only so many tiles.
inline constexpr int kMinItemSteps = 8;
inline constexpr int kMaxTermTiles = 3;

/// Within each 32 columns of a partial result, column 8j + g is stored at 4g + j. That is the
/// order in which both forms of tile hold them, so both store straight from registers.
inline constexpr int kPartialRun = 32;

inline constexpr int kMaxBands = 32;
inline constexpr int kMaxCombineSlots = 512;  ///< In one item.
inline constexpr int kStagePieces = 64;       ///< See combine_item.cuh.
inline constexpr int kPieceBytes = kTileOutputs * sizeof(std::uint16_t);

inline int steps(int cols) { return core::ceil_div(cols, kStepCols); }

inline bool has_channel_scales(const core::Matrix& matrix) {
  return matrix.scales.block_cols == core::kWholeAxis &&
         !matrix.scales.constant_over_rows(kScaleRows);
}

/// Whether it may have, in any arithmetic.
inline bool has_output_terms(const core::Matrix& matrix) {
  return has_channel_scales(matrix) || matrix.bias;
}

struct alignas(8) SortedRow {
  int token;
  float weight;
};

/// One entry for each row tile. It describes the tile's whole expert.
struct alignas(16) TileOwner {
  int expert;
  int first_row;
  int rows;
  int first_tile;

  [[nodiscard]] OCTOMOE_INLINE int tiles() const { return core::ceil_div(rows, kTileRows); }
};

struct Counters {
  int tiles;
  int next_ticket;
  alignas(128) int down_done[kMaxBands];  ///< The items of each band that have been published.
};

/// Rows padded with zeros to whole steps: 8-bit or FP16 codes with an FP32 scale for each row and
/// step, or BF16 in the arithmetic's order.
struct Activations {
  std::uint8_t* codes;
  std::int64_t stride;  ///< In bytes.
  float* scales;
  std::int64_t scale_row_stride;
  std::int64_t scale_step_stride;
};

struct Buffers {
  Counters* counters;
  TileOwner* tiles;
  int* gate_up_done;  ///< For each row tile, how many of its gate/up items have been published.
  SortedRow* rows;
  int* slot_rows;       ///< Each live slot's sorted row, or -1 if it is skipped.
  float* slot_weights;  ///< What each live slot's partial result is multiplied by.
  int* segment_counts;  ///< [kMaxSegments, experts].
  /// By token, or with `x_is_sorted` by sorted row. Each sorted row then lies where its partial
  /// result is going to: down starts on a row tile only when gate/up has finished with it.
  Activations x;
  bool x_is_sorted;
  Activations h;            ///< By sorted row.
  std::uint16_t* partials;  ///< By sorted row, unweighted; see kPartialRun and pack_partials.
  int partial_stride;
  bool keep_in_l2;  ///< Whether L2 is asked to prefer x, h and the partial results to the weights.
};

struct Params {
  core::Layer layer;
  core::Batch batch;
  Buffers buffers;
  Arithmetic arithmetic;
};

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

void prepare(const Queue& queue, const Params& params, bool stage_x);
void gemm_scaled(const Queue& queue, const GemmParams& params);
void gemm_bf16(const Queue& queue, const GemmParams& params);
void gemm_four_bit(const Queue& queue, const GemmParams& params);
/// Combines the outputs from `first_output` on.
void combine(const Queue& queue, const Params& params, int first_output);

}  // namespace octomoe::cuda::sm90
