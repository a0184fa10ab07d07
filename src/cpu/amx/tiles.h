// AMX's instructions, on eight tiles of 16 lines. GCC 12's intrinsics for them do not tell it what
// memory they use, so it deletes the stores that feed them.
#pragma once

#include <cstdint>

#include "cpu/engine.h"

namespace octomoe::cpu::tiles {

inline constexpr int kRows = 16;

/// Other libraries change the configuration, so each thread sets it in each call.
OCTOMOE_INLINE void configure() {
  static constexpr struct alignas(kLineBytes) {
    std::uint8_t palette[16] = {1};
    std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

OCTOMOE_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
OCTOMOE_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
OCTOMOE_INLINE void load(const void* first, std::int64_t stride_words) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(first), "r"(stride_words), "i"(kTile)
               : "memory");
}

template <int kTile>
OCTOMOE_INLINE void store(void* first, std::int64_t stride_words) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(first), "r"(stride_words), "i"(kTile)
               : "memory");
}

/// sums[row][input] += the dot products of weights[row][word] and inputs[word][input].
template <bool kInt8, int kSums, int kWeights, int kInputs>
OCTOMOE_INLINE void multiply() {
  if constexpr (kInt8) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kWeights), "i"(kInputs));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kWeights),
                 "i"(kInputs));
  }
}

}  // namespace octomoe::cpu::tiles
