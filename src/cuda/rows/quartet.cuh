// Four values in eight bytes, with FP16's precision and BF16's range. An FP16 layer stores its
// intermediate results so wherever there is no room for a scale.
//
// They are FP16 numbers under one power of two, which puts the largest just below 2^-8. That frees
// the top two bits of each one's exponent, and those eight bits hold the power. A value keeps 11
// bits down to 2^-5 of the largest, and is never off by more than 2^-16 of it beyond that. All four
// read as NaN if one was 2^118 or more, or no number.
#pragma once

#include <cstdint>

#include "cuda/rows/octet.cuh"

namespace octomoe::cuda {

inline constexpr std::uint32_t kPowerBits = 0x60006000;

__device__ __forceinline__ uint2 pack_quartet(float first, float second, float third,
                                              float fourth) {
  const auto exponent = [](float value) { return __float_as_uint(value) & kFp32ExponentBits; };
  const std::uint32_t largest =
      max(max(exponent(first), exponent(second)), max(exponent(third), exponent(fourth)));
  const std::uint32_t power = largest < 245U << 23 ? largest + (9U << 23) : kFp32ExponentBits;
  const float factor = __uint_as_float((254U << 23) - power);
  const std::uint32_t spread = (power & 0x78000000) | (power >> 12 & 0x7800);
  return make_uint2(
      (pack_fp16(first * factor, second * factor) & ~kPowerBits) | (spread << 2 & kPowerBits),
      (pack_fp16(third * factor, fourth * factor) & ~kPowerBits) | (spread & kPowerBits));
}

__device__ __forceinline__ float4 unpack_quartet(uint2 bits) {
  const std::uint32_t spread = (bits.x & kPowerBits) >> 2 | (bits.y & kPowerBits);
  const float power = __uint_as_float((spread | spread << 12) & kFp32ExponentBits);
  const float scale = fmaf(power, 0, power);  // Infinity becomes NaN.
  const float2 low = unpack_pair(bits.x & ~kPowerBits, DType::fp16);
  const float2 high = unpack_pair(bits.y & ~kPowerBits, DType::fp16);
  return make_float4(low.x * scale, low.y * scale, high.x * scale, high.y * scale);
}

}  // namespace octomoe::cuda
