// E2M1 codes, as MXFP4 and NVFP4 have them. A pair is columns c and c + 4 of a word of eight.
//
//   code   seem
//   BF16   s000000e em000000    its value times 2^-126, 0.5 included
#pragma once

#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/ptxas.cuh"

namespace octomoe::cuda {

__device__ __forceinline__ std::uint32_t e2m1_pair(const std::uint32_t* words, int index) {
  const std::uint32_t word = words[index / 4];
  // This has an odd column's bits in place, and the even one's four places lower.
  const std::uint32_t spread = index % 4 < 2
                                   ? lop3_select(0x01DC01DC, word << 2, shift_left_by_imad<8>(word))
                                   : lop3_select(0x01DC01DC, word >> 6, word);
  return (index % 2 == 0 ? shift_left_by_imad<4>(spread) : spread) & 0x81C081C0U;
}

}  // namespace octomoe::cuda
