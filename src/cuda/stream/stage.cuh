// A stage is what a warp takes through shared memory at a time: two steps of 128 columns, of two
// sets of 8 weight rows and of a group's activations. Each quad takes one row of each set, and each
// of its lanes 32 columns of each step.
#pragma once

#include <cstdint>

#include "cuda/formats/scale_runs.h"
#include "cuda/ptx/ptxas.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/rows/quartet.cuh"
#include "cuda/stream/plan.h"

namespace octomoe::cuda::stream {

inline constexpr int kLanePairs = kStepCols / 8;
inline constexpr int kRowBytes = 2 * kStageCols;

/// The set that this lane fetches.
__device__ __forceinline__ int own_set() { return lane_index() / 16; }

struct RunPlan {
  unsigned room;  ///< The bytes of a room that are used.
  /// Two lanes may copy a whole word each up to this column, from rows that start at up to this
  /// offset.
  int whole_cols;
  int whole_offset;
};

/// Those of a matrix of four-bit weights.
struct SourceRuns : MatrixRuns {
  RunPlan scale_plan;
  RunPlan zero_plan;
};

/// A matrix, as the kernels read it.
struct Source {
  const core::Matrix& matrix;
  const SourceRuns& runs;
};

/// Two sets of weight rows of one expert.
struct Job {
  Source sources[2];
  int expert;
  int first_rows[2];
};

/// A stage in shared memory.
struct Stage {
  std::uint8_t* codes;
  std::uint8_t* scales;
  std::uint8_t* rows;  ///< The activations.
};

/// Where a stage of activations keeps eight columns, so that neighbouring lanes read different
/// banks. They stay within their 128 bytes, or cp.async would ask L2 for each part of a line
/// separately.
__device__ __forceinline__ unsigned row_offset(unsigned row, unsigned octet) {
  return row * kRowBytes + (octet ^ octet / 8 % 2 ^ row % 2 * 2) * 16;
}

/// The lane's part of a step of a row of activations.
struct RowStep {
  alignas(16) std::uint32_t pairs[kLanePairs];

  __device__ __forceinline__ RowStep(const std::uint8_t* rows, int row, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint4*>(pairs)[i] = *reinterpret_cast<const uint4*>(
          rows + (row_offset(row, 4 * lane_in_quad()) ^ i * 16) + step * 2 * kStepCols);
    }
  }

  /// Pair `index` in the order in which the codes come: with `kInterleaves`, columns c and c + 4.
  template <bool kInterleaves>
  __device__ __forceinline__ std::uint32_t pair(int index) const {
    if (!kInterleaves) return pairs[index];
    const int first = index / 4 * 4 + index % 4 / 2;
    return __byte_perm(pairs[first], pairs[first + 2], index % 2 == 0 ? 0x5410 : 0x7632);
  }

  /// Pair `index` and the next, for an even index.
  __device__ __forceinline__ float4 values(int index, RowType type) const {
    if (type == RowType::quartets) return unpack_quartet({pairs[index], pairs[index + 1]});
    const DType dtype = type == RowType::fp16 ? DType::fp16 : DType::bf16;
    const float2 low = unpack_pair(pairs[index], dtype);
    const float2 high = unpack_pair(pairs[index + 1], dtype);
    return make_float4(low.x, low.y, high.x, high.y);
  }
};

}  // namespace octomoe::cuda::stream
