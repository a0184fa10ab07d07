// The tile for up to `kRows` rows. Weight traffic is the limit, so weights take wgmma's 64-row side
// and the rows its narrow side: three rows pad to 16, not 128.
//
// Each warpgroup multiplies two sets of 64 weight rows. For gate/up they are the same features of
// each half. For down they are the even and the odd eights of one half, which leaves each warp with
// 32 consecutive outputs.
#pragma once

#include "cuda/octet.cuh"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

template <int kRows>
struct NarrowTile {
  static constexpr int kCount = kRows / 2;

  int warp;  ///< Among the math warps.
  bool down;
  float sums[2][kCount] = {};
  float products[2][kCount] = {};

  __device__ __forceinline__ NarrowTile(int math_warp, Phase phase)
      : warp(math_warp), down(phase == Phase::down) {}

  __device__ __forceinline__ int row(int i) const { return i / 4 * 8 + 2 * lane_in_quad() + i % 2; }
  __device__ __forceinline__ int output(int set, int i) const {
    return first_output(set) + quad_index() + i / 2 % 2 * (down ? 16 : 8);
  }

  /// Adds one step, and calls release() as soon as it has finished with the stage.
  template <class Release>
  __device__ __forceinline__ void add_step(const Stage& stage, const float* row_scales,
                                           const float* weight_scales, Release release) {
    begin_multiplies();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      const int first =
          down ? warp / 4 * kHalfOutputs + set * 8 : set * kHalfOutputs + warp / 4 * 64;
      multiply_block(
          products[set],
          descriptor(shared_address(stage.weights) + first * kStepCols, down ? 2048 : 1024),
          descriptor(shared_address(stage.rows)));
    }
    float scales[2][kCount / 2];
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      const float weight = weight_scales[first_output(set) / kScaleRows];
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 pair = *reinterpret_cast<const float2*>(row_scales + row(i));
        scales[set][i / 2] = weight * pair.x;
        scales[set][i / 2 + 1] = weight * pair.y;
      }
    }
    pin(scales[0]);
    pin(scales[1]);
    finish_multiplies();
    release();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      pin(products[set]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[set][i] += scales[set][i / 4 * 2 + i % 2] * products[set][i];
      }
    }
  }

  /// A row's features lie in all eight warps, so they meet in shared memory for its maximum.
  __device__ __forceinline__ void store_activations(const Fp8Rows& h, Shared& shared,
                                                    const Item& item, int block) const {
#pragma unroll
    for (int first = 0; first < kRows; first += kTransposeRows) {
#pragma unroll
      for (int i = first / 2; i < (first + kTransposeRows) / 2; ++i) {
        shared.transposed[row(i) - first][output(0, i)] = sums[0][i];
      }
      sync_math_warps();  // The rows are complete.
      const int own_row = warp * 2 + lane_index() / 16;
      const int col = lane_index() % 16 * 8;
      Octet values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = shared.transposed[own_row][col + i];
      const QuantizedOctet quantized = quantize_block(values);
      sync_math_warps();  // They have been read.

      if (first + own_row >= item.rows) continue;
      const int target = item.first_row + first + own_row;
      *reinterpret_cast<uint2*>(h.codes + target * h.stride + block * kStepCols + col) =
          quantized.codes;
      if (col == 0) h.scales[block * h.scale_step_stride + target] = quantized.scale;
    }
  }

  __device__ __forceinline__ void store_partials(const Buffers& buffers, const Item& item,
                                                 int first_output, std::uint64_t policy) const {
    std::uint16_t* target = buffers.partials + first_output + warp * kPartialRun + quad_index() * 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 != 0 || row(i) >= item.rows) continue;
      store(
          target + std::int64_t{item.first_row + row(i)} * buffers.partial_stride,
          make_uint2(pack_bf16(sums[0][i], sums[1][i]), pack_bf16(sums[0][i + 2], sums[1][i + 2])),
          policy);
    }
  }

 private:
  /// This warp's first weight row in a set.
  __device__ __forceinline__ int first_output(int set) const {
    return down ? warp * 32 + set * 8 : set * kHalfOutputs + warp * 16;
  }

  __device__ __forceinline__ static void sync_math_warps() {
    asm volatile("bar.sync 1, %0;" ::"n"(kMathWarps * kWarp) : "memory");
  }
};

}  // namespace octomoe::cuda::sm90
