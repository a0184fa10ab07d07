// Arithmetic on two BF16 numbers at once, and on the bits of a word.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

__device__ __forceinline__ std::uint32_t mul_bf16x2(std::uint32_t a, std::uint32_t b) {
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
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

/// bits & mask | ones, in one instruction.
__device__ __forceinline__ std::uint32_t lop3_and_or(std::uint32_t bits, std::uint32_t mask,
                                                     std::uint32_t ones) {
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(bits), "r"(mask), "r"(ones));
  return bits;
}

}  // namespace octomoe::cuda
