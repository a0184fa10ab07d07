// BF16 and FP16, which stay as they are.
#pragma once

#include "cuda/formats/wide_codes.cuh"

namespace octomoe::cuda {

template <class F>
  requires(F::kBits == 16)
struct Codec<F> : WideCodec<F> {
  __device__ __forceinline__ static std::uint32_t unscaled(const std::uint32_t* words, int index,
                                                           std::uint32_t) {
    return words[index];
  }
};

}  // namespace octomoe::cuda
