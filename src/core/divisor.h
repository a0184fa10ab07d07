// Division by a run-time constant as one multiplication. A GPU has no integer divider.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace octomoe::core {

/// A positive int that divides quickly. A quotient is exact while the dividend is under 2^24,
/// and either its product with the divisor is under 2^40 or the divisor is a power of two.
class Divisor {
 public:
  // NOLINTNEXTLINE(*-explicit-*): it stands for an int everywhere.
  constexpr Divisor(int value = 1) : reciprocal_(((1ULL << 40U) - 1) / value + 1), value_(value) {}

  // NOLINTNEXTLINE(*-explicit-*)
  OCTOMOE_INLINE constexpr operator int() const { return value_; }

  [[nodiscard]] OCTOMOE_INLINE int quotient(int dividend) const {
    return static_cast<int>(static_cast<std::uint32_t>(dividend) * reciprocal_ >> 40U);
  }
  [[nodiscard]] OCTOMOE_INLINE int remainder(int dividend) const {
    return dividend - quotient(dividend) * value_;
  }

 private:
  std::uint64_t reciprocal_;
  int value_;
};

}  // namespace octomoe::core
