// The tile for more than 64 rows. Rows take wgmma's 64-row side, one half of them for each
// warpgroup, and each half of the weights in turn takes the other side.
//
// The tensor cores are the limit. A warpgroup waits for each product and scales it into its FP32
// sums while the other warpgroup's product runs.
#pragma once

#include "cuda/octet.cuh"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

struct WideTile {
  static constexpr int kCount = kHalfOutputs / 2;

  int warp;  ///< Among the math warps.
  float sums[2][kCount] = {};
  float products[kCount] = {};

  __device__ __forceinline__ WideTile(int math_warp, Phase) : warp(math_warp) {}

  __device__ __forceinline__ int row(int i) const {
    return warp * 16 + quad_index() + i / 2 % 2 * 8;
  }
  __device__ __forceinline__ int output(int half, int i) const {
    return half * kHalfOutputs + i / 4 * 8 + 2 * lane_in_quad() + i % 2;
  }

  /// Adds one step, and calls release() as soon as it has finished with the stage.
  template <class Release>
  __device__ __forceinline__ void add_step(const Stage& stage, const float* row_scales,
                                           const float* weight_scales, Release release) {
    const uint2 rows = descriptor(shared_address(stage.rows) + warp / 4 * 64 * kStepCols);
    const float row_scale[2] = {row_scales[row(0)], row_scales[row(2)]};
    const float4 weights = *reinterpret_cast<const float4*>(weight_scales);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      begin_multiplies();
      multiply_block(products, rows, descriptor(shared_address(stage.weights[half])));
      finish_multiplies();
      pin(products);
      if (half == 1) release();
      // Tying the scales to a product keeps ptxas from scaling between the wgmmas, where it stalls
      // them.
      const unsigned tie = __float_as_uint(products[0]) & opaque_zero();
      const float own[2] = {__uint_as_float(__float_as_uint(row_scale[0]) | tie),
                            __uint_as_float(__float_as_uint(row_scale[1]) | tie)};
      const float2 weight =
          half == 0 ? make_float2(weights.x, weights.y) : make_float2(weights.z, weights.w);
      const float scales[4] = {weight.x * own[0], weight.x * own[1], weight.y * own[0],
                               weight.y * own[1]};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[half][i] += scales[i / (kCount / 2) * 2 + i / 2 % 2] * products[i];
      }
      pin(sums[half]);
    }
  }

  __device__ __forceinline__ void store_activations(const Fp8Rows& h, Shared&, const Item& item,
                                                    int block) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) {  // The lane's two rows.
      const auto value = [&](int octet, int col) { return sums[0][4 * octet + first + col]; };
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) largest = fmaxf(largest, fabsf(value(i / 2, i % 2)));
      const float scale = core::fp8_scale(max_over_lanes<4>(largest));
      const float factor = core::fp8_inverse_scale(scale);
      const bool live = row(first) < item.rows;
      const int target = item.first_row + row(first);
      if (live && lane_in_quad() == 0) h.scales[block * h.scale_step_stride + target] = scale;

#pragma unroll
      for (int octet = 0; octet < 16; octet += 8) {
        // Word w has the lane's four codes of 16 columns. After the exchange, lane w has all 16.
        std::uint32_t words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const int at = octet + 2 * w;
          words[w] = pack_fp8(value(at, 0) * factor, value(at, 1) * factor,
                              value(at + 1, 0) * factor, value(at + 1, 1) * factor);
        }
        transpose_quad(words);
        if (!live) continue;
        const int col = block * kStepCols + octet * 8 + lane_in_quad() * 16;
        *reinterpret_cast<uint4*>(h.codes + target * h.stride + col) = make_uint4(
            __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
            __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632));
      }
    }
  }

  __device__ __forceinline__ void store_partials(const Buffers& buffers, const Item& item,
                                                 int first_output, std::uint64_t policy) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) {  // The lane's two rows.
      if (row(first) >= item.rows) continue;
      std::uint16_t* target = buffers.partials + first_output + lane_in_quad() * 8 +
                              std::int64_t{item.first_row + row(first)} * buffers.partial_stride;
#pragma unroll
      for (int run = 0; run < kTileOutputs / kPartialRun; ++run) {
        const float* values = &sums[run / 4][run % 4 * 16 + first];
        store(reinterpret_cast<uint4*>(target + run * kPartialRun),
              make_uint4(pack_bf16(values[0], values[4]), pack_bf16(values[8], values[12]),
                         pack_bf16(values[1], values[5]), pack_bf16(values[9], values[13])),
              policy);
      }
    }
  }
};

}  // namespace octomoe::cuda::sm90
