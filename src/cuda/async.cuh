// Hopper's asynchronous instructions: barriers in shared memory, and TMA copies.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/cache.cuh"
#include "cuda/copy.cuh"

namespace octomoe::cuda {

/// An mbarrier. It completes a phase each time its count of arrivals, and any bytes, have come.
struct Barrier {
  std::uint64_t state;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  /// Every lane counts. One arriving for all is no faster, and racecheck cannot follow that.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    arrive();
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  /// Arrives when this thread's copy_16 and copy_4 so far have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  /// Waits for the phase of this parity. Parity 1 passes at once on a fresh barrier.
  __device__ __forceinline__ void wait(unsigned parity) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

/// True in one lane of the warp, in a way that lets ptxas issue TMA copies without a loop.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.s32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

/// A position in a ring of `kSize` buffers.
template <unsigned kSize>
struct Ring {
  unsigned count = 0;

  __device__ __forceinline__ unsigned index() const { return count % kSize; }
  /// The parity to wait for until this buffer has been filled.
  __device__ __forceinline__ unsigned filled() const { return count / kSize % 2; }
  /// The parity to wait for until its previous contents have been used.
  __device__ __forceinline__ unsigned emptied() const { return filled() ^ 1; }
  __device__ __forceinline__ void advance() { ++count; }
};

__device__ __forceinline__ void copy_box(void* target, const CUtensorMap& map, int col, int row,
                                         int expert, Barrier& landed, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(expert), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Orders ordinary accesses to shared memory before those of wgmma and TMA.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders the ordinary writes to global memory that this thread has seen before its TMA reads.
__device__ __forceinline__ void fence_global_for_tma() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace octomoe::cuda
