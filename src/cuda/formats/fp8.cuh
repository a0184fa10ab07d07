// FP8 E4M3.
//
//   code   seeeemmm
//   BF16   s0000eee emmm0000    its value times 2^-120, subnormal codes included
//
// A NaN code reads as 480.
#pragma once

#include "cuda/formats/wide_codes.cuh"

namespace octomoe::cuda {

template <>
struct Codec<core::Fp8> : WideCodec<core::Fp8> {
  __device__ __forceinline__ static std::uint32_t unscaled(const std::uint32_t* words, int index,
                                                           std::uint32_t) {
    return mul_bf16x2(byte_pair(words, index) << 4 & 0x87F087F0U, power_bf16x2(120));
  }
};

}  // namespace octomoe::cuda
