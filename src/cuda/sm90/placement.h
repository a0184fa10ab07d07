// Which item a ticket stands for. An expert's items form a grid of row tiles by weight columns.
//
// The row tiles are cut into panels. Within a panel, neighbouring tickets take the same weights, so
// that all but one of them find those in L2.
//
// A cluster of two blocks takes each ticket together. They take two row tiles of one column, and
// each loads half of the weights for both. A panel's odd last tile is lone: they take two of its
// columns.
#pragma once

#include <algorithm>

#include "core/portable.h"

namespace octomoe::cuda::sm90 {

/// The most row tiles in a panel. It was the fastest power of two on an H100.
inline constexpr int kPanelTiles = 16;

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
  // Equal panels, so that a remainder does not read all the weights again for itself.
  const int full_panel =
      core::round_up(core::ceil_div(tiles, core::ceil_div(tiles, kPanelTiles)), 2);
  const int first_tile = ticket / (tile_tickets * full_panel) * full_panel;
  const int panel = std::min(full_panel, tiles - first_tile);
  const int turn = (ticket - first_tile * tile_tickets) / panel;
  const int index = (ticket - first_tile * tile_tickets) % panel;
  if (cluster_blocks == 1) return {first_tile + index, turn, false, false};

  const int pairs = panel / 2;
  if (index == 2 * pairs)
    return {first_tile + index, std::min(2 * turn + rank, columns - 1), false, true};
  const int second = index >= pairs ? 1 : 0;
  return {first_tile + 2 * (index - second * pairs) + rank, 2 * turn + second, true, false};
}

}  // namespace octomoe::cuda::sm90
