// Integer codes. The unsigned ones have a zero point, which is the middle code unless it is given.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "octomoe/weight.h"

namespace octomoe::core {

/// The even column is the low half of a byte.
OCTOMOE_INLINE unsigned nibble_at(const std::uint8_t* row, int col) {
  return row[col / 2] >> (col % 2 * 4) & 15U;
}

template <Format kName, DType kType, int kWidth>
struct IntegerFormat {
  static constexpr Format kFormat = kName;
  static constexpr DType kStorage = kType;
  static constexpr int kBits = kWidth;
  static constexpr bool kScaled = true;
  static constexpr int kZero = kType == DType::int8 ? 0 : 1 << (kBits - 1);
  static constexpr bool kTakesA8 = kName != Format::uint8;
  static constexpr float kLargest = (1 << (kBits - 1)) - 1;

  OCTOMOE_INLINE static float decode(const std::uint8_t* row, int col) {
    if (kBits == 4) return static_cast<float>(nibble_at(row, col));
    return static_cast<float>(kType == DType::int8 ? static_cast<std::int8_t>(row[col]) : row[col]);
  }

  /// The nearest code less `zero`. Rounds to even and saturates.
  template <class T>
  OCTOMOE_INLINE static T nearest(T value, T zero) {
    constexpr float kRounder = 0x1.8p23F;  // The floats next to it are the integers.
    const T within = smaller(kZero + kLargest - zero, larger(kZero - kLargest - 1 - zero, value));
    return within + kRounder - kRounder;
  }

  OCTOMOE_INLINE static unsigned encode(float value, float zero) {
    const float code = nearest(value, zero) + zero;
    return static_cast<unsigned>(static_cast<int>(code)) & ((1U << kBits) - 1);
  }
};

using Int8 = IntegerFormat<Format::int8, DType::int8, 8>;
using Uint8 = IntegerFormat<Format::uint8, DType::uint8, 8>;
using Int4 = IntegerFormat<Format::int4, DType::uint8, 4>;

}  // namespace octomoe::core
