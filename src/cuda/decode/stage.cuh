// A stage is what a warp takes through shared memory at a time: two steps of 128 columns, of two
// sets of 8 weight rows and of a group's activations. Each quad takes one row of each set, and each
// of its lanes 32 columns of each step.
#pragma once

#include <cstdint>

#include "cuda/warp.cuh"

namespace octomoe::cuda::decode {

inline constexpr int kStepCols = 128;
inline constexpr int kStageSteps = 2;
inline constexpr int kStageCols = kStageSteps * kStepCols;
inline constexpr int kSetRows = 8;

inline constexpr int kLanePairs = kStepCols / 8;
inline constexpr int kBf16RowBytes = 2 * kStageCols;

/// The set that this lane fetches.
__device__ __forceinline__ int own_set() { return lane_index() / 16; }

/// Keeps a value in a register. ptxas would otherwise derive it again for every stage.
__device__ __forceinline__ unsigned kept(unsigned value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

/// A stage in shared memory.
struct Stage {
  std::uint8_t* codes;
  std::uint8_t* scales;
  std::uint8_t* rows;  ///< The activations.
};

/// Where a stage of BF16 rows keeps eight columns, so that neighbouring lanes read different banks.
/// They stay within their 128 bytes, or cp.async would ask L2 for each part of a line separately.
__device__ __forceinline__ unsigned bf16_offset(unsigned row, unsigned octet) {
  return row * kBf16RowBytes + (octet ^ octet / 8 % 2 ^ row % 2 * 2) * 16;
}

/// The lane's part of a step of a BF16 row.
struct Bf16Step {
  alignas(16) std::uint32_t pairs[kLanePairs];

  __device__ __forceinline__ Bf16Step(const std::uint8_t* rows, int row, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint4*>(pairs)[i] = *reinterpret_cast<const uint4*>(
          rows + (bf16_offset(row, 4 * lane_in_quad()) ^ i * 16) + step * 2 * kStepCols);
    }
  }

  /// Pair `index` in the order in which the codes of F come.
  template <class F>
  __device__ __forceinline__ std::uint32_t pair(int index) const {
    if (F::kBits != 4) return pairs[index];
    const int first = index / 4 * 4 + index % 4 / 2;
    return __byte_perm(pairs[first], pairs[first + 2], index % 2 == 0 ? 0x5410 : 0x7632);
  }
};

}  // namespace octomoe::cuda::decode
