// Issuing wgmma.
#pragma once

#include <cstdint>

#include "cuda/ptx/ptxas.cuh"
#include "cuda/ptx/wgmma_shapes.cuh"

namespace octomoe::cuda {

/// Describes rows of 128 bytes with the 128-byte swizzle, in sets of 8 that are `set_bytes` apart.
__device__ __forceinline__ uint2 descriptor(std::uint32_t address, int set_bytes = 1024) {
  return make_uint2((address >> 4) + (1U << 16), set_bytes >> 4 | 1U << 30);
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Ends a batch of multiplies, and waits for all batches but the last `kPending`.
template <int kPending = 0>
__device__ __forceinline__ void wgmma_commit_and_wait() {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned %0;" ::"n"(kPending)
               : "memory");
}

}  // namespace octomoe::cuda
