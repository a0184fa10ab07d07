// The checked description of a stable sort of slots by expert.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/batch.h"
#include "core/layer.h"

namespace octomoe::core {

/// A GPU divides the slots into at most this many segments, one for each block.
inline constexpr int kMaxSortSegments = 64;

struct Sorting {
  Batch batch;  ///< Only its ids, and how many are live.
  Subset subset;
  int align = 1;  ///< Each expert's slots start at a multiple of this.
  /// Each expert's slots in turn, and -1 everywhere else.
  std::int32_t* order = nullptr;
  std::int32_t* starts = nullptr;          ///< [experts].
  std::int32_t* counts = nullptr;          ///< [experts].
  std::int32_t* segment_counts = nullptr;  ///< Scratch: [kMaxSortSegments, experts].

  /// The size of `order`, which is the most that any ids can need.
  static std::int64_t length(std::int64_t slots, std::int64_t experts, std::int64_t align) {
    return (slots + std::min(slots, experts) * (align - 1)) / align * align;
  }
  [[nodiscard]] int length() const {
    return static_cast<int>(length(batch.slots(), subset.count, align));
  }
};

}  // namespace octomoe::core
