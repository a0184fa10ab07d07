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

  /// Rounds to nearest even and saturates. The steps are 0.5 up to 2, 1 up to 4, and then 2.
  OCTOMOE_INLINE static unsigned encode(float value, float /*zero*/) {
    const float size = fabsf(value);
    const float code = size < 2   ? rintf(2 * size)
                       : size < 4 ? rintf(size) + 2
                                  : rintf(size / 2) + 4;
    return static_cast<unsigned>(fminf(code, 7)) | (value < 0 ? 8U : 0U);
  }
};

}  // namespace octomoe::core
