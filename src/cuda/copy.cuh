// Asynchronous copies from global to shared memory, by single threads.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void copy_16(std::uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

__device__ __forceinline__ void copy_16(std::uint32_t target, const void* source,
                                        std::uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target),
               "l"(source), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void copy_4(std::uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

/// Makes the thread's copies since the last call one batch.
__device__ __forceinline__ void end_copy_batch() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until all but the thread's latest `kPending` batches have landed.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace octomoe::cuda
