// Steering the compiler, where it would make slow code. No result depends on any of these.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {

/// A zero that ptxas cannot see through, for giving it a dependency that it would otherwise drop.
__device__ __forceinline__ unsigned opaque_zero() { return gridDim.y - 1; }

/// Keeps the compiler from moving a use of `values` across the asynchronous statements round it.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <class Word, int kCount>
__device__ __forceinline__ void pin(Word (&values)[kCount]) {
#pragma unroll
  for (Word& value : values) asm volatile("" : "+r"(value)::"memory");
}

/// Keeps a value in a register. ptxas would otherwise derive it again for every stage.
__device__ __forceinline__ unsigned kept(unsigned value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

/// `value`, in a way that depends on `varying`, so that ptxas does not keep what it reads from
/// there in registers throughout a loop that seldom needs it. `varying` must not be negative.
template <class T>
__device__ __forceinline__ const T& unhoisted(const T& value, int varying) {
  asm volatile("" : "+r"(varying));
  return (&value)[varying >> 31];
}

/// ptxas would give most shifts to the logic unit, even where that is the limit and the multiplier
/// is idle.
template <int kBits>
__device__ __forceinline__ unsigned shift_left_by_imad(unsigned value) {
  return value * (gridDim.y << kBits);
}

/// value >> 16, for the same reason.
__device__ __forceinline__ unsigned high_half_by_dp2a(unsigned value) {
  return __dp2a_lo(value, 0x0100U, 0U);
}

}  // namespace octomoe::cuda
