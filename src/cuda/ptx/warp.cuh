// Exchanges between the lanes of a warp.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

/// Tells the compiler that all lanes hold `value`, so that it can live in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// The whole warp must call it.
__device__ __forceinline__ int warp_index() {
  return uniform(static_cast<int>(threadIdx.x / kWarp));
}

__device__ __forceinline__ unsigned lanes_below() { return (1U << lane_index()) - 1; }

/// Tensor-core fragments give each quad of lanes a row, and each lane of it two columns.
__device__ __forceinline__ int quad_index() { return lane_index() / 4; }
__device__ __forceinline__ int lane_in_quad() { return lane_index() % 4; }

/// The maximum over each aligned run of `kLanes` lanes. NaN is ignored.
template <int kLanes>
__device__ __forceinline__ float max_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

/// Within each quad, lane i's values[j] becomes lane j's values[i].
template <class T>
__device__ __forceinline__ void transpose_quad(T (&values)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const T received = __shfl_xor_sync(kAllLanes, upper ? values[low] : values[high], distance);
      values[low] = upper ? received : values[low];
      values[high] = upper ? values[high] : received;
    }
  }
}

/// Calls visit(index) in one warp of the grid for each index below `count`.
template <class Visit>
__device__ __forceinline__ void for_each_by_warp(int count, Visit visit) {
  const int warps = blockDim.x / kWarp;
  for (int index = blockIdx.x * warps + warp_index(); index < count; index += gridDim.x * warps) {
    visit(index);
  }
}

}  // namespace octomoe::cuda
