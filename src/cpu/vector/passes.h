// A stream has registers for only a few inputs. A few more take further passes over the tile, which
// is then in cache: that costs less than decoding it into panels.
#pragma once

#include "cpu/engine.h"

namespace octomoe::cpu {

/// Calls stream(first input, count, upcoming) for equal shares of at most `most` inputs.
template <class Stream>
OCTOMOE_INLINE void in_passes(const Tile& tile, int total, int most, Upcoming& upcoming,
                              Stream stream) {
  struct Again final : Upcoming {
    Tile own;
    Tile tile() override { return own; }
  } again;
  again.own = tile;
  for (int first = 0, left = core::ceil_div(total, most); left > 0; --left) {
    const int count = (total - first) / left;
    stream(first, count, left > 1 ? again : upcoming);
    first += count;
  }
}

}  // namespace octomoe::cpu
