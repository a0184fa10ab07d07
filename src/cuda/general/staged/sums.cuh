// A warp's sums. Weight rows take mma's M side and the tile's rows its N side, so a short tile is
// padded by little.
#pragma once

#include "cuda/general/staged/layout.cuh"

namespace octomoe::cuda::general::staged {

/// The rows of one mma.
inline constexpr int kSliceRows = 8;

/// A lane's sums for one slice, as mma's fragments: two rows times its four weight rows of a set.
struct SliceSums {
  float values[2][4];

  __device__ __forceinline__ float& at(int row, int own) {
    return values[own / 2][own % 2 * 2 + row];
  }
};

/// `kSets` neighbouring warps have the same sets, and take the tile's rows in turn, 16 at a time.
template <int kCount, int kMostRows>
struct WarpSums {
  static constexpr int kSets = kCount;
  static constexpr int kSlices = kMostRows / kSliceRows / kSets;
  static constexpr int kLeastRows = 16 * kSets;

  SliceSums sets[kSets][kSlices];

  /// Where the warp's first row lies in the tile, and how far beyond it a slice starts.
  __device__ __forceinline__ static int first_row() { return thread() / kWarp % kSets * 16; }
  __device__ __forceinline__ static int slice_start(int slice) {
    return slice / 2 * kLeastRows + slice % 2 * kSliceRows;
  }
  /// Where the lane's first weight row of a set lies in its half.
  __device__ __forceinline__ static unsigned place(int set) {
    return own_place() - first_row() + 16 * set;
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kSets * kSlices; ++i) sets[i / kSlices][i % kSlices] = {};
  }
};

}  // namespace octomoe::cuda::general::staged
