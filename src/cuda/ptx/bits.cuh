// Arithmetic on two BF16 numbers at once, and on the bits of a word.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

__device__ __forceinline__ std::uint32_t mul_bf16x2(std::uint32_t a, std::uint32_t b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
#else
  // Adding -0 changes no product.
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(0x80008000U));
#endif
  return a;
}

__device__ __forceinline__ std::uint32_t fma_bf16x2(std::uint32_t a, std::uint32_t b,
                                                    std::uint32_t c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ std::uint32_t add_bf16x2(std::uint32_t a, std::uint32_t b) {
  return fma_bf16x2(a, 0x3F803F80, b);
}

/// 2^exponent, twice.
__host__ __device__ constexpr std::uint32_t power_bf16x2(int exponent) {
  return (exponent < -126 ? 1U << (exponent + 133) : (exponent + 127U) << 7) * 0x10001U;
}

/// Byte i of the result is byte `selectors` >> 4i & 7 of `low` and `high`. If that nibble's top bit
/// is set, it is eight copies of that byte's top bit instead.
__device__ __forceinline__ std::uint32_t prmt(std::uint32_t low, std::uint32_t high,
                                              std::uint32_t selectors) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selectors));
  return low;
}

/// The bits of `set` where `mask` is, and of `clear` elsewhere.
__device__ __forceinline__ std::uint32_t lop3_select(std::uint32_t mask, std::uint32_t set,
                                                     std::uint32_t clear) {
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(set) : "r"(set), "r"(mask), "r"(clear));
  return set;
}

/// bits & mask | ones, in one instruction.
__device__ __forceinline__ std::uint32_t lop3_and_or(std::uint32_t bits, std::uint32_t mask,
                                                     std::uint32_t ones) {
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(bits), "r"(mask), "r"(ones));
  return bits;
}

}  // namespace octomoe::cuda
