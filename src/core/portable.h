// What lets one definition serve the host and the device.
#pragma once

#include <cstring>

#ifdef __CUDACC__
#define OCTOMOE_INLINE __host__ __device__ __forceinline__
#else
#define OCTOMOE_INLINE inline __attribute__((always_inline))
#endif

namespace octomoe::core {

template <class To, class From>
OCTOMOE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// Of numbers, or of vectors of them. They give `a` when `b` is NaN. On x86 each is one
/// instruction, where fmaxf is a call.
template <class T>
OCTOMOE_INLINE T larger(T a, T b) {
  return b > a ? b : a;
}
template <class T>
OCTOMOE_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OCTOMOE_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
OCTOMOE_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace octomoe::core
