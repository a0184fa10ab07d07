// A stage is what a warp takes through shared memory at a time: two steps of 128 columns, of two
// sets of 8 weight rows and of a group's activations. Each quad takes one row of each set, and each
// of its lanes 32 columns of each step.
#pragma once

#include <cstdint>

#include "cuda/formats/scale_runs.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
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
/// banks in each of RowStep's ways. They stay within their 128 bytes, or cp.async would ask L2 for
/// each part of a line separately.
__device__ __forceinline__ unsigned row_offset(unsigned row, unsigned octet) {
  return row * kRowBytes + (octet ^ octet / 8 % 2 ^ 0x65742130U >> 4 * row & 7) * 16;
}

/// Which columns of a step a lane multiplies. Each mma takes the next four of every lane.
enum class LaneCols : std::uint8_t {
  run,        ///< 32 consecutive ones, as in the wgmma pipeline for four-bit weights.
  half_runs,  ///< 16 of each half, as there for 8-bit weights.
  pairs,      ///< Two of each eight, so that an mma's columns are consecutive, as there for BF16.
};

/// The lane's part of a step of a row of activations.
struct RowStep {
  alignas(16) std::uint32_t pairs[kLanePairs];

  /// Where the lane starts to read, for a group of that width. An empty column reads another's row,
  /// or stale bytes. They reach only its own unused sums.
  __device__ __forceinline__ static unsigned start(LaneCols cols, int width) {
    if (cols == LaneCols::pairs)
      return row_offset(min(lane_index() % 8, width - 1), lane_index() / 8);
    return row_offset(min(quad_index(), width - 1),
                      lane_in_quad() * (cols == LaneCols::run ? 4 : 2));
  }

  __device__ __forceinline__ RowStep(const std::uint8_t* rows, LaneCols cols, unsigned start,
                                     int step) {
    // Octet 8 is 128 bytes on, and swizzled as the next.
    const unsigned second_half = cols == LaneCols::run ? 32 : 128 + 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned offset =
          start ^ i / 2 * second_half ^ i % 2 * (cols == LaneCols::pairs ? 64 : 16);
      const std::uint8_t* source = rows + offset + step * 2 * kStepCols;
      if (cols == LaneCols::pairs) {
        ldmatrix_x4(reinterpret_cast<std::uint32_t (&)[4]>(pairs[4 * i]), shared_address(source));
      } else {
        reinterpret_cast<uint4*>(pairs)[i] = *reinterpret_cast<const uint4*>(source);
      }
    }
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
