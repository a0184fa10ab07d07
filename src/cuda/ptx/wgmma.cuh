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

/// Waits for all batches.
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/// Whether any thread of the warpgroup passes true. It takes named barrier `barrier`.
__device__ __forceinline__ int any_in_warpgroup(int barrier, bool value) {
  int any;
  asm volatile(
      "{\n.reg .pred own, any;\nsetp.ne.s32 own, %2, 0;\nbar.red.or.pred any, %1, 128, own;\n"
      "selp.s32 %0, 1, 0, any;\n}"
      : "=r"(any)
      : "r"(barrier), "r"(int{value}));
  return __any_sync(kAllLanes, any != 0);  // So that ptxas knows it to be uniform.
}

}  // namespace octomoe::cuda
