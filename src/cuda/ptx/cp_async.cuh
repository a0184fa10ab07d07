// Asynchronous copies from global to shared memory, by single threads.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// With a policy, CUDA 13.0's ptxas emits an illegal instruction (`desc[UR1]` in the SASS) if it
/// keeps part of `target` in a uniform register. Every GPU test of that kernel then fails.
__device__ __forceinline__ void cp_async_16(std::uint32_t target, const void* source,
                                            std::uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target),
               "l"(source), "l"(policy)
               : "memory");
}

/// Unless `wanted`, it writes zeros and reads nothing.
__device__ __forceinline__ void cp_async_16_zfill(std::uint32_t target, const void* source,
                                                  bool wanted) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.s32 skip, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, skip;\n}" ::"r"(target),
      "l"(source), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void cp_async_16(std::uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

/// Through L1, which then has the other half of the sector.
__device__ __forceinline__ void cp_async_16_cached(std::uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

/// Without a branch.
__device__ __forceinline__ void cp_async_16_if(bool wanted, std::uint32_t target,
                                               const void* source) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16;\n}" ::"r"(target),
      "l"(source), "r"(int{wanted})
      : "memory");
}

/// cp_async_16_zfill that also brings the `kBytes` round the source into L2.
template <int kBytes>
__device__ __forceinline__ void cp_async_16_prefetch(std::uint32_t target, const void* source,
                                                     bool wanted) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.s32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, skip;\n}" ::"r"(target),
      "l"(source), "r"(int{wanted}), "n"(kBytes)
      : "memory");
}

__device__ __forceinline__ void cp_async_4(std::uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

__device__ __forceinline__ void cp_async_8(std::uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
}

/// Reads only the first `bytes`, and writes zeros for the rest.
__device__ __forceinline__ void cp_async_8(std::uint32_t target, const void* source,
                                           unsigned bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

/// Ends a group of this thread's copies.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all its groups but the last `kPending`.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Waits for all this thread's copies.
__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace octomoe::cuda
