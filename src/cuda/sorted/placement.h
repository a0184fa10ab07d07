// Which item a ticket stands for. An expert's items form a grid of row tiles by weight columns.
//
// The row tiles are cut into supertiles. Within a supertile, neighbouring tickets take the same
// weights, so that all but one of them find those in L2.
//
// A cluster of two blocks takes each ticket together. They take two row tiles of one column, and
// each loads half of the weights for both. A supertile's odd last tile is lone: they take two of
// its columns.
#pragma once

#include <algorithm>

#include "core/portable.h"

namespace octomoe::cuda::sorted {

/// The most row tiles in a supertile. It was the fastest power of two on an H100.
inline constexpr int kSupertileTiles = 16;

struct Placement {
  int tile;
  /// With an odd number of columns, a shared ticket may be one past the last, and is then void.
  /// A lone tile has its last column done twice, so that both blocks take equally many steps.
  int column;
  bool shared;
  bool lone;
};

OCTOMOE_INLINE int tickets_per_tile(int columns, int cluster_blocks) {
  return (columns + cluster_blocks - 1) >> (cluster_blocks - 1);
}

/// `ticket` counts within an expert of `tiles` row tiles, and `rank` within the cluster.
OCTOMOE_INLINE Placement place(int ticket, int tiles, int columns, int cluster_blocks, int rank) {
  if (tiles == 1 && cluster_blocks == 1) return {0, ticket, false, false};  // Saves the divisions.
  const int tile_tickets = tickets_per_tile(columns, cluster_blocks);
  // Equal supertiles, so that a remainder does not read all the weights again for itself.
  const int full_supertile =
      core::round_up(core::ceil_div(tiles, core::ceil_div(tiles, kSupertileTiles)), 2);
  const int first_tile = ticket / (tile_tickets * full_supertile) * full_supertile;
  const int supertile = std::min(full_supertile, tiles - first_tile);
  const int turn = (ticket - first_tile * tile_tickets) / supertile;
  const int index = (ticket - first_tile * tile_tickets) % supertile;
  if (cluster_blocks == 1) return {first_tile + index, turn, false, false};

  const int pairs = supertile / 2;
  if (index == 2 * pairs)
    return {first_tile + index, std::min(2 * turn + rank, columns - 1), false, true};
  const int second = index >= pairs ? 1 : 0;
  return {first_tile + 2 * (index - second * pairs) + rank, 2 * turn + second, true, false};
}

}  // namespace octomoe::cuda::sorted
