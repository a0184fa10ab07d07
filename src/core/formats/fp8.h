// FP8 E4M3 (no infinities; 0x7F and 0xFF are NaN), and the rule for dynamic scales.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "octomoe/weight.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace octomoe::core {

inline constexpr float kFp8Max = 448.0F;

/// Activations get one scale for each token and this many columns.
inline constexpr int kActivationBlock = 128;

OCTOMOE_INLINE float fp8_to_float(std::uint8_t code) {
#ifdef __CUDA_ARCH__
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
#else
  const std::uint32_t bits = code & 0x7FU;
  auto magnitude = bit_cast<float>((bits << 20U) + (120U << 23U));
  if (bits < 8) magnitude = static_cast<float>(bits) * 0x1p-9F;
  if (bits == 0x7F) magnitude = NAN;
  return (code & 0x80U) != 0 ? -magnitude : magnitude;
#endif
}

/// Rounds to nearest even and saturates; NaN stays NaN.
OCTOMOE_INLINE std::uint8_t float_to_fp8(float value) {
#ifdef __CUDA_ARCH__
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
  const std::uint32_t sign = (bit_cast<std::uint32_t>(value) >> 24U) & 0x80U;
  const float magnitude = std::fabs(value);
  const auto bits = bit_cast<std::uint32_t>(magnitude);
  std::uint32_t code = ((bits + 0x7FFFFU + ((bits >> 20U) & 1U)) >> 20U) - (120U << 3U);
  // Floats next to 2^14 are 2^-9 apart, as the subnormal codes are, so the sum does the rounding.
  if (magnitude < 0x1p-6F) code = bit_cast<std::uint32_t>(magnitude + 0x1p14F) & 0xFU;
  if (magnitude >= kFp8Max) code = 0x7E;
  if (std::isnan(value)) code = 0x7F;
  return static_cast<std::uint8_t>(sign | code);
#endif
}

struct Fp8 {
  static constexpr Format kFormat = Format::fp8;
  static constexpr DType kStorage = DType::fp8;
  static constexpr int kBits = 8;
  static constexpr bool kScaled = true;
  static constexpr int kZero = 0;
  static constexpr bool kTakesA8 = true;
  static constexpr float kLargest = kFp8Max;

  OCTOMOE_INLINE static float decode(const std::uint8_t* row, int col) {
    return fp8_to_float(row[col]);
  }
  OCTOMOE_INLINE static unsigned encode(float value, float /*zero*/) { return float_to_fp8(value); }
};

/// This keeps a scale's reciprocal finite, so that a block of zeros quantises to zeros.
inline constexpr float kLeastScale = 0x1p-126F;

/// The scale that maps `largest` to the largest code.
OCTOMOE_INLINE float fp8_scale(float largest) {
  return fmaxf(largest * (1.0F / kFp8Max), kLeastScale);
}

/// What activations are multiplied by before they are rounded to codes.
OCTOMOE_INLINE float fp8_inverse_scale(float scale) {
#ifdef __CUDA_ARCH__
  // An IEEE division is a function call, which would serialise the wgmma pipeline round it.
  return __fdividef(1.0F, scale);
#else
  return 1.0F / scale;
#endif
}

}  // namespace octomoe::core
