// Rows that come already grouped by expert. They run as a batch with top_k 1, whose ids this makes.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "core/portable.h"

namespace octomoe::core {

struct Grouping {
  Array starts;  ///< [experts]; when absent, each expert has `capacity` rows to itself.
  Array counts;  ///< [experts].
  int experts = 0;
  int capacity = 0;
  // One chunk of the rows, and where its ids and weights go.
  int first_row = 0;
  int rows = 0;
  Array ids;
  Array weights;
  int max_sms = 0;

  /// The first expert that claims `row`, or -1. Any starts and counts are safe.
  [[nodiscard]] OCTOMOE_INLINE int owner(int row) const {
    if (!starts) return row % capacity < counts.int_at(row / capacity) ? row / capacity : -1;
    for (int expert = 0; expert < experts; ++expert) {
      const std::int64_t start = starts.int_at(expert);
      const std::int64_t count = counts.int_at(expert);
      const auto place = static_cast<std::uint64_t>(row) - static_cast<std::uint64_t>(start);
      // NOLINTNEXTLINE(modernize-use-integer-sign-comparison): the count is positive there.
      if (start <= row && count > 0 && place < static_cast<std::uint64_t>(count)) return expert;
    }
    return -1;
  }

  OCTOMOE_INLINE void assign(int index) const {
    ids.set_int(index, 0, owner(first_row + index));
    weights.set(index, 0, 1);
  }
};

}  // namespace octomoe::core
