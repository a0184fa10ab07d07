// Eight consecutive values of a row, which is 16 bytes of a 16-bit type: loading, storing and
// quantising them, for rows of any type and alignment.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "core/formats/table.h"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {

using Octet = float[8];

/// The columns that a warp covers with one octet in each lane.
inline constexpr int kWarpOctetCols = 8 * kWarp;

inline constexpr std::uint32_t kFp32ExponentBits = 0x7F800000;

__device__ __forceinline__ std::uint32_t pack_bf16(float low, float high) {
  return core::bit_cast<std::uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ __forceinline__ std::uint32_t pack_fp16(float low, float high) {
  return core::bit_cast<std::uint32_t>(__floats2half2_rn(low, high));
}

/// `dtype` is BF16 or FP16.
__device__ __forceinline__ float2 unpack_pair(std::uint32_t word, DType dtype) {
  return dtype == DType::bf16
             ? make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U))
             : __half22float2(core::bit_cast<__half2>(word));
}

/// Four FP8 or INT8 codes.
template <Format kFormat>
__device__ __forceinline__ std::uint32_t pack_codes(float first, float second, float third,
                                                    float fourth) {
  if (kFormat == Format::fp8) return __nv_fp8x4_e4m3(make_float4(first, second, third, fourth)).__x;
  // The sum rounds a value to an integer, and leaves that in its low bits.
  const auto code = [](float value) { return __float_as_uint(__fadd_rn(value, 0x1.8p23F)); };
  return __byte_perm(__byte_perm(code(first), code(second), 0x40),
                     __byte_perm(code(third), code(fourth), 0x40), 0x5410);
}

/// The largest magnitude among a block's values, which sets its scale.
template <Format kFormat>
struct Extreme {
  float largest = 0;

  /// INT8 has no code for NaN, so that has to spoil the scale. Its bits are above any number's.
  __device__ __forceinline__ void add(float value) {
    if (kFormat != Format::int8) {
      largest = fmaxf(largest, fabsf(value));
    } else {
      largest = __uint_as_float(max(__float_as_uint(largest), __float_as_uint(fabsf(value))));
    }
  }

  /// Of the block that `kLanes` neighbouring lanes hold. FP16's is a power of two, which leaves
  /// 16-bit input exact.
  template <int kLanes>
  __device__ __forceinline__ float scale() const {
    if (kFormat == Format::fp8) return core::fp8_scale(max_over_lanes<kLanes>(largest));
    if (kFormat == Format::fp16) {
      const std::uint32_t bits = __float_as_uint(max_over_lanes<kLanes>(largest));
      return fmaxf(__uint_as_float(bits & kFp32ExponentBits) * 0x1p-14F, core::kLeastScale);
    }
    const float all = max_over_lanes<kLanes>(fminf(largest, INFINITY));
    return all < INFINITY ? core::activation_scale(kFormat, all) : NAN;
  }
};

__device__ __forceinline__ void unpack(uint4 bits, DType dtype, Octet& values) {
  const std::uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair(words[i], dtype);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ __forceinline__ uint4 pack(const Octet& values, DType dtype) {
  std::uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = dtype == DType::bf16 ? pack_bf16(values[2 * i], values[2 * i + 1])
                                    : pack_fp16(values[2 * i], values[2 * i + 1]);
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

/// Whether every octet of the row that starts at `row` is one aligned 16-byte word.
__device__ __forceinline__ bool is_packed(const void* row, DType dtype, int cols) {
  return core::size_bytes(dtype) == 2 && cols % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(row) % 16 == 0;
}

/// Loads the octets at `col`, `col` + kWarpOctetCols and so on. Past `cols` come zeros.
template <int kCount>
__device__ __forceinline__ void load_octets(const core::Array& array, std::int64_t row, int col,
                                            int cols, Octet (&octets)[kCount]) {
  const void* start = array.address(row);
  if (is_packed(start, array.dtype, cols)) {
    uint4 bits[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int first = col + i * kWarpOctetCols;
      if (first < cols) bits[i] = static_cast<const uint4*>(start)[first / 8];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) unpack(bits[i], array.dtype, octets[i]);
    return;
  }
  // A constant type in each branch lets all the loads be in flight together.
  const auto load_as = [&](DType dtype) {
#pragma unroll
    for (int i = 0; i < kCount * 8; ++i) {
      const int at = col + i / 8 * kWarpOctetCols + i % 8;
      octets[i / 8][i % 8] = at < cols ? core::load_float(start, dtype, at) : 0.0F;
    }
  };
  switch (array.dtype) {
    case DType::fp32: return load_as(DType::fp32);
    case DType::bf16: return load_as(DType::bf16);
    case DType::fp16: return load_as(DType::fp16);
    case DType::fp8:
    // The checks refuse the rest.
    case DType::e8m0:
    case DType::uint8:
    case DType::int8:
    case DType::fp64:
    case DType::int32:
    case DType::int64: break;
  }
  load_as(DType::fp8);
}

/// Stores the part of the octet at `col` that lies before `cols`.
__device__ __forceinline__ void store_octet(const core::Array& array, std::int64_t row, int col,
                                            int cols, const Octet& values) {
  void* start = array.address(row);
  if (is_packed(start, array.dtype, cols)) {
    if (col < cols) static_cast<uint4*>(start)[col / 8] = pack(values, array.dtype);
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (col + i < cols) core::store_float(start, array.dtype, col + i, values[i]);
  }
}

template <Format kFormat>
using OctetCodes = std::conditional_t<kFormat == Format::fp16, uint4, uint2>;

template <Format kFormat>
__device__ __forceinline__ OctetCodes<kFormat> to_codes(const Octet& values, float factor) {
  Octet scaled;
#pragma unroll
  for (int i = 0; i < 8; ++i) scaled[i] = values[i] * factor;
  if constexpr (kFormat == Format::fp16) {
    return pack(scaled, DType::fp16);
  } else {
    return make_uint2(pack_codes<kFormat>(scaled[0], scaled[1], scaled[2], scaled[3]),
                      pack_codes<kFormat>(scaled[4], scaled[5], scaled[6], scaled[7]));
  }
}

template <Format kFormat>
struct QuantizedOctet {
  OctetCodes<kFormat> codes;
  float scale;
};

/// Quantises the activation block that sixteen neighbouring lanes hold. The whole warp calls it.
template <Format kFormat>
__device__ __forceinline__ QuantizedOctet<kFormat> quantize_block(const Octet& values) {
  Extreme<kFormat> extreme;
#pragma unroll
  for (const float value : values) extreme.add(value);
  const float scale = extreme.template scale<core::kActivationBlock / 8>();
  return {to_codes<kFormat>(values, core::fp8_inverse_scale(scale)), scale};
}

/// Moves that block's values to where quantising them for such weights would put them.
__device__ __forceinline__ void round_block(Octet& values, Format format) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  const float scale =
      core::activation_scale(format, max_over_lanes<core::kActivationBlock / 8>(largest));
  const float factor = core::fp8_inverse_scale(scale);
#pragma unroll
  for (float& value : values) value = core::round_activation(format, value * factor) * scale;
}

}  // namespace octomoe::cuda
