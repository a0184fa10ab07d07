// Barriers in shared memory.
#pragma once

#include <cstdint>

#include "cuda/ptx/cp_async.cuh"

namespace octomoe::cuda {

/// Waits until is_done(), or else makes the launch fail, so that no wait for another block can hang
/// the GPU. It counts polls, not time, since a block may be descheduled. They take tens of seconds.
template <class Test>
__device__ __forceinline__ void poll_or_trap(Test is_done) {
  constexpr int kQuickPolls = 1 << 10;
  constexpr int kMostPolls = 1 << 24;
#pragma unroll 1
  for (int polls = 0; !is_done(); ++polls) {
    if (polls == kMostPolls) __trap();
    if (polls > kQuickPolls) __nanosleep(1000);
  }
}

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
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
        "@!done bra again;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
  /// The same for an arrival from another block, which never comes if the two have read different
  /// plans from a workspace that something else writes to.
  __device__ __forceinline__ void wait_or_trap(unsigned parity) {
    poll_or_trap([&] { return try_wait(parity); });
  }

 private:
  __device__ __forceinline__ bool try_wait(unsigned parity) {
    int done;
    asm volatile(
        "{\n.reg .pred done;\nmbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.s32 %0, 1, 0, done;\n}"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return done != 0;
  }
};

}  // namespace octomoe::cuda
