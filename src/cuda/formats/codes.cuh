// Expanding each format's codes to pairs of BF16, exactly and in registers, on Hopper.
//
// A dot product ignores the order of its terms. So a lane takes consecutive codes of a row and
// pairs them as is cheapest, the activations are put in that order, and no weight is repacked.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats/table.h"
#include "cuda/ptx/bits.cuh"
#include "cuda/rows/octet.cuh"

namespace octomoe::cuda {

/// Bytes 2 * index and the next, each sign-extended to 16 bits.
__device__ __forceinline__ std::uint32_t byte_pair(const std::uint32_t* words, int index) {
  std::uint32_t bits;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(bits)
      : "r"(words[index / 2]), "r"(index % 2 == 0 ? 0x9180 : 0xB3A2));
  return bits;
}

/// What expand_bf16x2 adds to its codes for this zero point.
__device__ __forceinline__ std::uint32_t zero_offset(unsigned zero) {
  const float offset = static_cast<float>(128 - static_cast<int>(zero));
  return pack_bf16(offset, offset);
}

/// Columns 2 * index and the next of `words`, less the zero point and unscaled. FP16 stays as it
/// is, and the four-bit formats are in expander.cuh.
template <class F>
__device__ __forceinline__ std::uint32_t expand_bf16x2(const std::uint32_t* words, int index,
                                                       std::uint32_t offset) {
  constexpr std::uint32_t k128 = 0x43004300;  // Its mantissa's last bit counts one.
  if constexpr (F::kBits == 16) {
    return words[index];
  } else if constexpr (std::is_same_v<F, core::Fp8>) {
    // Sign, exponent and mantissa in their BF16 places give the value times 2^-120, subnormal codes
    // included. A NaN code reads as 480.
    return mul_bf16x2(byte_pair(words, index) << 4 & 0x87F087F0U, 0x7B807B80);
  } else {
    static_assert(F::kBits == 8);
    // 128 plus the low seven bits, less 128 or 256 by the top one.
    const std::uint32_t bits = byte_pair(words, index);
    const std::uint32_t top = lop3_and_or(F::kZero == 0 ? bits : ~bits, 0x00800080, 0xC300C300);
    const std::uint32_t centred = add_bf16x2(lop3_and_or(bits, 0x007F007F, k128), top);
    return F::kZero == 0 ? centred : add_bf16x2(centred, offset);
  }
}

/// `given`, as a constant if the format allows no other.
template <class F>
__device__ __forceinline__ DType scale_type_of(DType given) {
  return F::kFormat == Format::mxfp4 ? DType::e8m0 : given;
}

/// core::scale_from_bits without a branch. Bits above the scale's own are ignored.
__device__ __forceinline__ float scale_from_word(std::uint32_t bits, DType type) {
  const bool e8m0 = type == DType::e8m0;
  const std::uint32_t moved = type == DType::bf16 ? bits << 16 : e8m0 ? bits << 24 >> 1 : bits;
  const float half = core::fp16_to_float(static_cast<std::uint16_t>(bits));
  const float value = __uint_as_float(max(moved, e8m0 ? __float_as_uint(0x1p-127F) : 0U));
  return type == DType::fp16 ? half : value;
}

}  // namespace octomoe::cuda
