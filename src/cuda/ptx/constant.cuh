// A kernel's parameters lie in constant memory, and its cache starts cold.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {

/// Brings the first `kBytes` of them into the cache, while the block has to wait anyway. All of its
/// `warps` call this.
template <int kBytes>
__device__ __forceinline__ void warm_up_parameters(const void* params, int warps) {
  constexpr int kLineWords = 64 / sizeof(int);
  int bits = 0;
  for (int i = warp_index() * kLineWords; i < kBytes / sizeof(int); i += warps * kLineWords)
    bits |= static_cast<const int*>(params)[i];
  if (bits == 0x1E3779B9) __nanosleep(1);  // Any use keeps the loads.
}

}  // namespace octomoe::cuda
