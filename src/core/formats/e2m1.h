// E2M1 codes, two to a byte: a sign in bit 3, and then 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/formats/integers.h"

namespace octomoe::core {

/// What the formats with these codes share. They differ in their scales.
struct E2m1 {
  static constexpr DType kStorage = DType::uint8;
  static constexpr int kBits = 4;
  static constexpr bool kScaled = true;
  static constexpr int kZero = 0;
  static constexpr float kLargest = 6;

  OCTOMOE_INLINE static float decode(const std::uint8_t* row, int col) {
    const unsigned code = nibble_at(row, col);
    // A digit for twice each magnitude, from the right.
    const float magnitude = static_cast<float>(0xC8643210U >> (code % 8 * 4) & 15U) / 2;
    return code < 8 ? magnitude : -magnitude;
  }

  /// The magnitude of the code nearest to a magnitude. Rounds to even and saturates.
  template <class T>
  OCTOMOE_INLINE static T nearest(T size, T /*zero*/) {
    using Bits = decltype(+(size < T{}));
    const T within = smaller(T{} + kLargest, size);
    // The steps are 0.5 up to 2, 1 up to 4, and then 2, as are those of the floats next to this.
    const Bits power = larger(Bits{} + 0x3F800000, bit_cast<Bits>(within) & 0x7F800000);
    const auto rounder = bit_cast<T>(power + (22 << 23));
    return within + rounder - rounder;
  }

  OCTOMOE_INLINE static unsigned encode(float value, float zero) {
    const auto halves = static_cast<int>(2 * nearest(fabsf(value), zero));
    // A digit for each number of halves, from the right.
    return (0x7000605043210ULL >> (4 * halves) & 7U) | (value < 0 ? 8U : 0U);
  }
};

}  // namespace octomoe::core
