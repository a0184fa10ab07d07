// Issuing wgmma, and keeping the compiler out of its way.
#pragma once

#include <cstdint>

#include "cuda/sm90/wgmma_shapes.cuh"

namespace octomoe::cuda::sm90 {

/// Describes rows of 128 bytes with the 128-byte swizzle, in sets of 8 that are `set_bytes` apart.
__device__ __forceinline__ uint2 descriptor(std::uint32_t address, int set_bytes = 1024) {
  return make_uint2((address >> 4) + (1U << 16), set_bytes >> 4 | 1U << 30);
}

__device__ __forceinline__ void begin_multiplies() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Ends a batch of multiplies, and waits for all batches but the last `kPending`.
template <int kPending = 0>
__device__ __forceinline__ void finish_multiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned %0;" ::"n"(kPending)
               : "memory");
}

/// A zero that ptxas cannot see through, for giving it a dependency that it would otherwise drop.
__device__ __forceinline__ unsigned opaque_zero() { return gridDim.y - 1; }

/// Keeps the compiler from moving a use of `values` across the asynchronous statements round it.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <class Word, int kCount>
__device__ __forceinline__ void pin(Word (&values)[kCount]) {
#pragma unroll
  for (Word& value : values) asm volatile("" : "+r"(value)::"memory");
}

}  // namespace octomoe::cuda::sm90
