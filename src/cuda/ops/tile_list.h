// What a sort can tell a GEMM of its tiles: the runs of Sorting::align places in the order.
#pragma once

#include "core/portable.h"

namespace octomoe::cuda {

struct SortedTile {
  int bits;

  /// `rows` is under 256.
  OCTOMOE_INLINE static SortedTile of(int expert, int rows) { return {expert * 256 + rows}; }
  [[nodiscard]] OCTOMOE_INLINE int expert() const { return bits >> 8; }
  [[nodiscard]] OCTOMOE_INLINE int rows() const { return bits & 255; }
};

/// The tiles that have any slots, which are the first. Null if it is not wanted.
struct TileList {
  SortedTile* tiles = nullptr;
  int* count = nullptr;
};

}  // namespace octomoe::cuda
