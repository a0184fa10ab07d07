// TMA, Hopper's copy engine, and the fences between it and ordinary accesses.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace octomoe::cuda {

/// True in one lane of the warp, in a way that lets ptxas issue TMA copies without a loop.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.s32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map, int col, int row,
                                         int expert, Mbarrier& landed, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(expert), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void tma_prefetch_descriptor(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Orders ordinary accesses to shared memory before those of wgmma and TMA.
__device__ __forceinline__ void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders the ordinary writes to global memory that this thread has seen before its TMA reads.
__device__ __forceinline__ void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace octomoe::cuda
