// What the kernels of a sorted pipeline hand to each other.
//
//   prepare  converts x, sorts the slots by expert, and cuts each expert's rows into tiles
//   gemm     gate/up, activation and down, for every tile; it also combines all
//            bands of outputs but the last
//   combine  adds each token's partial results in the order of its ids
#pragma once

#include <cstdint>

#include "core/batch.h"
#include "core/layer.h"
#include "core/sorting.h"
#include "cuda/sorted/arithmetic.h"
#include "cuda/sorted/order.h"

namespace octomoe::cuda {
class Queue;
}

namespace octomoe::cuda::sorted {

inline constexpr int kTileRows = 128;     ///< Sorted rows in a tile, at most.
inline constexpr int kHalfOutputs = 128;  ///< Weight rows in each half of a tile.
inline constexpr int kTileOutputs = 2 * kHalfOutputs;
inline constexpr int kStepCols = core::kActivationBlock;  ///< At most.
inline constexpr int kPanelBytes = 128;                   ///< Of each row.

/// Within each 32 columns of a partial result, column 8j + g is stored at 4g + j. That is the
/// order in which both forms of tile hold them, so both store straight from registers.
inline constexpr int kPartialRun = 32;

inline constexpr int kMaxBands = 32;
inline int steps(int cols) { return core::ceil_div(cols, kStepCols); }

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
};

struct Counters {
  int tiles;
  int next_ticket;
  int next_down_ticket;                   ///< If down has a launch of its own.
  alignas(128) int down_done[kMaxBands];  ///< The items of each band that have been published.
};

/// Rows in the arithmetic's order, padded with zeros to whole steps: 8-bit or FP16 codes with an
/// FP32 scale for each row and step, or BF16.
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
  bool packed;      ///< Whether the partial results have 8 bits: see packed.cuh.
};

struct Params {
  core::Layer layer;
  core::Batch batch;
  Buffers buffers;
  Arithmetic arithmetic;
  core::Divisor tile_rows;  ///< At most kTileRows.
  /// Whether BF16 activations are rounded as for FP8, for a8 with scales that FP8 products cannot
  /// take.
  bool rounds;

  [[nodiscard]] OCTOMOE_INLINE int tiles_of(const TileOwner& owner) const {
    return tile_rows.quotient(owner.rows + tile_rows - 1);
  }
};

void prepare(const Queue& queue, const Params& params, bool converts_x);
/// For Arithmetic::scales_whole_rows: x after prepare, and h in its place.
void quantize_x(const Queue& queue, const Params& params);
void quantize_h(const Queue& queue, const Params& params);
/// Combines the outputs from `first_output` on.
void combine(const Queue& queue, const Params& params, int first_output);

}  // namespace octomoe::cuda::sorted
