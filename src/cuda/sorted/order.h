// The order in which the GEMM kernel's work is handed out. A ticket is a place in that order, and
// comes after the tickets of all that it needs.
//
// Down may run in bands of outputs, each across all the row tiles. A band is combined during the
// next, while its partial results are still in L2. The last is left to the combine kernel.
//
//   gate/up | down 0 | down 1, combine 0 | down 2, combine 1 | ...
//
// When even one tile of outputs is too much for L2, down is limited by storing its results and
// gate/up by its products. The two are then mixed, with gate/up some row tiles ahead.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"
#include "cuda/sorted/placement.h"

namespace octomoe::cuda::sorted {

enum class Phase : std::uint8_t { gate_up, down, combine, stop };

/// So that no item has to wait, it comes about two for each multiprocessor after those it needs.
inline constexpr int kCombineLagItems = 264;
inline constexpr int kLeadTiles = 96;
static_assert(kLeadTiles >= kSupertileTiles, "or down could come before its own gate/up");

/// How the work is cut into items.
struct Schedule {
  int cluster_blocks;  ///< 1, or 2 to share the loads of weights.
  int gate_up_items;   ///< For each row tile.
  int down_items;      ///< For each row tile, in all the bands.
  int down_span;       ///< The output tiles in one down item.
  int bands;
  int band_items;       ///< For each row tile, in each band but the last.
  int combine_rows;     ///< The rows of the output in one combine item.
  int combine_tickets;  ///< For each band.
  bool mixes_phases;    ///< Only with one band.

  [[nodiscard]] OCTOMOE_INLINE int band_tiles() const { return band_items * down_span; }

  [[nodiscard]] OCTOMOE_INLINE int columns(int band) const {
    return std::min(band_items, down_items - band * band_items);
  }
  /// A band of one column leaves a lone tile no second, so a cluster takes any two row tiles.
  [[nodiscard]] OCTOMOE_INLINE bool pairs_any_tiles() const {
    return cluster_blocks == 2 && bands > 1 && band_items == 1;
  }
  [[nodiscard]] OCTOMOE_INLINE int down_tickets(int tiles, int band) const {
    if (pairs_any_tiles()) return core::ceil_div(tiles, 2);
    return tiles * tickets_per_tile(columns(band), cluster_blocks);
  }
};

struct Turn {
  Phase phase;
  int band;
  int index;  ///< Among the tickets of that phase and band.
};

/// `ticket` counts from the end of the first band.
OCTOMOE_INLINE Turn turn_in_later_band(const Schedule& schedule, int tiles, int ticket) {
  const int combines = schedule.combine_tickets;
  const int period = schedule.down_tickets(tiles, 0) + combines;
  const int band = 1 + ticket / period;
  const int place = ticket % period;
  const int downs = schedule.down_tickets(tiles, band);
  if (band >= schedule.bands || place >= downs + combines) return {Phase::stop, 0, 0};

  const int lag = std::min(kCombineLagItems >> (schedule.cluster_blocks - 1), downs);
  if (place < lag) return {Phase::down, band, place};
  const int stride = (downs - lag) / combines + 1;
  const int before = (place - lag) / stride;
  if (before < combines && (place - lag) % stride == 0) return {Phase::combine, band - 1, before};
  return {Phase::down, band, place - std::min(before + 1, combines)};
}

/// What `ticket` stands for in a batch of `tiles` row tiles.
OCTOMOE_INLINE Turn turn_of(const Schedule& schedule, int tiles, int ticket) {
  const int gate_up = tickets_per_tile(schedule.gate_up_items, schedule.cluster_blocks);
  const int down = tickets_per_tile(schedule.down_items, schedule.cluster_blocks);
  const int lead = schedule.mixes_phases && tiles > kLeadTiles ? kLeadTiles : tiles;
  if (ticket < lead * gate_up) return {Phase::gate_up, 0, ticket};
  if (ticket < tiles * gate_up + (tiles - lead) * down) {
    const int tile = (ticket - lead * gate_up) / (gate_up + down);
    const int rest = (ticket - lead * gate_up) % (gate_up + down);
    if (rest < gate_up) return {Phase::gate_up, 0, (lead + tile) * gate_up + rest};
    return {Phase::down, 0, tile * down + rest - gate_up};
  }
  ticket -= tiles * gate_up;
  const int first_band = schedule.down_tickets(tiles, 0);
  if (ticket < first_band) return {Phase::down, 0, ticket};
  return turn_in_later_band(schedule, tiles, ticket - first_band);
}

}  // namespace octomoe::cuda::sorted
