// Vector loads from shared memory, by its 32-bit addresses.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

__device__ __forceinline__ void load_shared(std::uint32_t (&words)[4], std::uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void load_shared(std::uint32_t& low, std::uint32_t& high,
                                            std::uint32_t address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(low), "=r"(high)
               : "r"(address)
               : "memory");
}

}  // namespace octomoe::cuda
