// Barriers in shared memory.
#pragma once

#include <cstdint>

#include "cuda/ptx/cp_async.cuh"

namespace octomoe::cuda {

/// An mbarrier. It completes a phase each time its count of arrivals, and any bytes, have come.
struct Mbarrier {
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
  __device__ __forceinline__ void arrive_expect_tx(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  /// Arrives when this thread's cp_async_16 and cp_async_4 so far have landed.
  __device__ __forceinline__ void arrive_after_cp_async() {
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

}  // namespace octomoe::cuda
