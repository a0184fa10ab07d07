// Signals between a kernel and the host's threads.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

__device__ __forceinline__ void store_release_sys(std::uint32_t* target, std::uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}

__device__ __forceinline__ std::uint32_t load_acquire_sys(const void* source) {
  std::uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ std::int64_t global_timer_ns() {
  std::int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace octomoe::cuda
