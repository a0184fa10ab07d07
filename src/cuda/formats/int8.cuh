// INT8, and UINT8 with a zero point. A code is the sum of two BF16 numbers.
//
//   code   tlllllll
//   BF16   01000011 0lllllll    128 plus the low seven bits
//   BF16   11000011 t0000000    -128 or -256; for UINT8, t is inverted
#pragma once

#include "cuda/formats/wide_codes.cuh"

namespace octomoe::cuda {

template <class F>
  requires(F::kFormat == Format::int8 || F::kFormat == Format::uint8)
struct Codec<F> : WideCodec<F> {
  __device__ __forceinline__ static std::uint32_t unscaled(const std::uint32_t* words, int index,
                                                           std::uint32_t offset) {
    const std::uint32_t bits = byte_pair(words, index);
    const std::uint32_t top = lop3_and_or(F::kZero == 0 ? bits : ~bits, 0x00800080, 0xC300C300);
    const std::uint32_t centred = add_bf16x2(lop3_and_or(bits, 0x007F007F, 0x43004300), top);
    return F::kZero == 0 ? centred : add_bf16x2(centred, offset);
  }
};

}  // namespace octomoe::cuda
