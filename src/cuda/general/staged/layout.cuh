// Which weight rows a block's tile has, and where they lie in a stage.
//
//   stage   [half][set][16 weight rows][4 words]   [tile_rows][4, 8 or 16 words of activations]
//
// BF16 weights and their activations are read with ldmatrix. Otherwise a lane takes one word of
// codes, as the formats' expanders want them, and the activations of the same columns.
#pragma once

#include <cstdint>

#include "cuda/general/plan.h"
#include "cuda/general/staged/params.h"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda::general::staged {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kHalfRows = 16 * kWarps;  ///< Of weights.
inline constexpr int kWeightWords = 4;         ///< Of 16 bytes, in a step of a weight row.
inline constexpr int kWeightBytes = 2 * kHalfRows * kWeightWords * 16;
inline constexpr int kMaxDepth = 4;

/// Each stage may start an item, while a slower warp still stores the one before them all.
inline constexpr int kSlotLists = kMaxDepth + 1;
using SlotLists = int[kSlotLists][kTileRows];

/// threadIdx.x, read anew. The compiler would otherwise keep what each item derives from it in
/// registers, which the products need.
__device__ __forceinline__ unsigned thread() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kThreads);
  return index;
}

/// The sizes of a step of weights of format F.
template <class F, bool kOwnZeros>
struct Step {
  using Codes = F;
  static constexpr bool kZeros = kOwnZeros;
  static constexpr bool kExpands = F::kBits < 16;
  static constexpr int kMostRows = kExpands ? kExpandingTileRows : kTileRows;
  static constexpr int kWordCols = 128 / F::kBits;
  static constexpr int kCols = kWeightWords * kWordCols;
  static constexpr int kRowWords = kCols / 8;
};

/// Where a word lies among rows of `kWords`, so that ldmatrix's eight rows, or else the lanes of
/// two quads, read different banks. It stays within its 128 bytes, or cp.async would ask L2 for
/// each part of a line separately.
template <class Step, int kWords>
__device__ __forceinline__ unsigned word_offset(unsigned row, unsigned word) {
  const unsigned by_quads = kWords == 4 ? 0 : kWords == 8 ? row % 2 : word / 8 + row % 2 * 2;
  return (row * kWords + (word ^ (Step::kExpands ? by_quads : row / 2 % 4))) * 16;
}

/// A set is 16 weight rows of each half. A lane has sums for four: `own` / 2 is the half.
inline constexpr int kOwnRows = 4;

/// Where the lane's first lies in its half, in the set of its warp's number. Its second is eight
/// further on.
__device__ __forceinline__ unsigned own_place() {
  return thread() / kWarp * 16 + thread() % kWarp / 4;
}

/// A tile of one expert's rows times a tile of its weights.
struct Item {
  SortedTile tile;
  int first_col;  ///< Of the target.

  __device__ __forceinline__ Item(const Params& params, int index, SortedTile of_index)
      : tile(of_index),
        first_col(params.columns.remainder(index) * (params.gated ? 1 : 2) * kHalfRows) {}

  /// The column of the target that a place in the first half gives. Weight rows are dealt out so
  /// that a lane's results are neighbours.
  __device__ __forceinline__ int target_col(const Params& params, unsigned place) const {
    return first_col + (place / 16 * 8 + place % 8) * (params.gated ? 2 : 4) + place / 8 % 2;
  }

  /// Its row in the matrix, which may have fewer.
  __device__ __forceinline__ int weight_row(const Params& params, unsigned place) const {
    const unsigned col = target_col(params, place);
    return params.interleaves ? (col & ~7U) + col % 8 / 2 + col % 2 * 4 : col;
  }
};

/// How far a lane's weight row `own` lies in its matrix beyond the lane's first.
__device__ __forceinline__ int rows_on(const Params& params, int own) {
  const int halves_apart = params.gated ? 0 : params.interleaves ? 1 : 2;
  return own / 2 * halves_apart + own % 2 * (params.interleaves ? 4 : 1);
}

}  // namespace octomoe::cuda::general::staged
