// Telling L2 what to keep.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

/// How soon a line should make room for others.
enum class Evict : std::uint8_t { first, normal, last };

__device__ __forceinline__ std::uint64_t cache_policy(Evict evict) {
  std::uint64_t policy;
  if (evict == Evict::first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else if (evict == Evict::last) {
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void store(void* target, uint4 bits, std::uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(target),
               "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(policy));
}

/// Without a branch.
__device__ __forceinline__ void store_if(bool wanted, void* target, uint2 bits,
                                         std::uint64_t policy) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %4, 0;\n"
      "@wanted st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;\n}" ::"l"(target),
      "r"(bits.x), "r"(bits.y), "l"(policy), "r"(int{wanted}));
}

__device__ __forceinline__ void store_if(bool wanted, void* target, std::uint32_t bits) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n@wanted st.global.b32 [%0], %1;\n}" ::"l"(
          target),
      "r"(bits), "r"(int{wanted}));
}

inline constexpr int kLineBytes = 128;

/// Safe before the data is final, since every write passes through L2.
__device__ __forceinline__ void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/// Leaves the line's content undefined, so that L2 need not write it to memory.
__device__ __forceinline__ void discard_line(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

}  // namespace octomoe::cuda
