// Reading and writing single elements whose type is known only at run time.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/formats/fp8.h"
#include "core/portable.h"
#include "octomoe/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace octomoe::core {

/// A digit for each DType, from the right. On a GPU a switch would cost several branches.
OCTOMOE_INLINE constexpr int size_bytes(DType dtype) {
  return static_cast<int>(0x8484221111ULL >> (4 * static_cast<unsigned>(dtype)) & 15U);
}
static_assert(size_bytes(DType::int8) == 1 && size_bytes(DType::bf16) == 2 &&
              size_bytes(DType::fp32) == 4 && size_bytes(DType::int64) == 8);

OCTOMOE_INLINE float bf16_to_float(std::uint16_t bits) {
  return bit_cast<float>(static_cast<std::uint32_t>(bits) << 16U);
}

OCTOMOE_INLINE std::uint16_t float_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
#endif
}

#ifdef __aarch64__
using HostFp16 = __fp16;  // GCC 12's C++ has _Float16 on x86 alone.
#elif !defined(__CUDACC__)
using HostFp16 = _Float16;
#endif

OCTOMOE_INLINE float fp16_to_float(std::uint16_t bits) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(bits));
#else
  return static_cast<float>(bit_cast<HostFp16>(bits));
#endif
}

OCTOMOE_INLINE std::uint16_t float_to_fp16(float value) {
#ifdef __CUDACC__
  return __half_as_ushort(__float2half_rn(value));
#else
  return bit_cast<std::uint16_t>(static_cast<HostFp16>(value));
#endif
}

/// 2^(code - 127); 255 is NaN.
OCTOMOE_INLINE float e8m0_to_float(std::uint8_t code) {
  if (code == 0) return 0x1p-127F;
  if (code == 0xFF) return NAN;
  return bit_cast<float>(static_cast<std::uint32_t>(code) << 23U);
}

/// Element `index` of a floating-point array. The checks turn uint8 scales into DType::e8m0.
OCTOMOE_INLINE float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::fp32) return static_cast<const float*>(data)[index];
  if (dtype == DType::bf16 || dtype == DType::fp16) {
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
    return dtype == DType::bf16 ? bf16_to_float(bits) : fp16_to_float(bits);
  }
  if (dtype == DType::fp64) return static_cast<float>(static_cast<const double*>(data)[index]);
  const std::uint8_t code = static_cast<const std::uint8_t*>(data)[index];
  return dtype == DType::fp8 ? fp8_to_float(code) : e8m0_to_float(code);
}

/// load_float for scales, in two steps, so that a GPU thread need not wait for its load at once.
OCTOMOE_INLINE std::uint32_t load_scale_bits(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::fp32) return static_cast<const std::uint32_t*>(data)[index];
  if (dtype == DType::e8m0 || dtype == DType::fp8) {
    return static_cast<const std::uint8_t*>(data)[index];
  }
  return static_cast<const std::uint16_t*>(data)[index];
}

OCTOMOE_INLINE float scale_from_bits(std::uint32_t bits, DType dtype) {
  if (dtype == DType::fp32) return bit_cast<float>(bits);
  if (dtype == DType::e8m0) return e8m0_to_float(static_cast<std::uint8_t>(bits));
  if (dtype == DType::fp8) return fp8_to_float(static_cast<std::uint8_t>(bits));
  const auto half = static_cast<std::uint16_t>(bits);
  return dtype == DType::bf16 ? bf16_to_float(half) : fp16_to_float(half);
}

/// Stores to an array of BF16, FP16 or FP32.
OCTOMOE_INLINE void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::fp32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        dtype == DType::bf16 ? float_to_bf16(value) : float_to_fp16(value);
  }
}

/// Element `index` of an int32 or int64 array.
OCTOMOE_INLINE std::int64_t load_int(const void* data, DType dtype, std::int64_t index) {
  return dtype == DType::int32 ? static_cast<const std::int32_t*>(data)[index]
                               : static_cast<const std::int64_t*>(data)[index];
}

/// A two-dimensional strided array. A stride of 0 repeats one row or column; null data is absent.
struct Array {
  void* data = nullptr;
  std::int64_t row_stride = 0;  ///< In elements.
  std::int64_t col_stride = 0;
  DType dtype = DType::fp32;

  OCTOMOE_INLINE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] OCTOMOE_INLINE std::int64_t index(std::int64_t row, std::int64_t col) const {
    return row * row_stride + col * col_stride;
  }
  [[nodiscard]] OCTOMOE_INLINE void* address(std::int64_t row, std::int64_t col = 0) const {
    return static_cast<char*>(data) + index(row, col) * size_bytes(dtype);
  }
  [[nodiscard]] OCTOMOE_INLINE float at(std::int64_t row, std::int64_t col = 0) const {
    return load_float(data, dtype, index(row, col));
  }
  [[nodiscard]] OCTOMOE_INLINE std::int64_t int_at(std::int64_t row, std::int64_t col = 0) const {
    return load_int(data, dtype, index(row, col));
  }
  OCTOMOE_INLINE void set(std::int64_t row, std::int64_t col, float value) const {
    store_float(data, dtype, index(row, col), value);
  }
  OCTOMOE_INLINE void set_int(std::int64_t row, std::int64_t col, int value) const {
    if (dtype == DType::int32) {
      static_cast<std::int32_t*>(data)[index(row, col)] = value;
    } else {
      static_cast<std::int64_t*>(data)[index(row, col)] = value;
    }
  }
  /// Whether every row starts at a multiple of `bytes`.
  [[nodiscard]] bool is_aligned(int bytes) const {
    return (reinterpret_cast<std::intptr_t>(data) | row_stride * size_bytes(dtype)) % bytes == 0;
  }
  OCTOMOE_INLINE void skip(std::int64_t elements) {
    data = static_cast<char*>(data) + elements * size_bytes(dtype);
  }
  [[nodiscard]] OCTOMOE_INLINE Array from_row(std::int64_t row) const {
    return {data != nullptr ? address(row) : nullptr, row_stride, col_stride, dtype};
  }
};

}  // namespace octomoe::core
