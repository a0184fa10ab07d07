// The tiles for activations that are scaled into the weights' type: FP8, INT8 or FP16. Each step's
// products move to FP32 sums, where the scales change. FP16 weights have none of their own.
#pragma once

#include <type_traits>
#include <utility>

#include "cuda/sm90/tiles/narrow.cuh"
#include "cuda/sm90/tiles/wide.cuh"

namespace octomoe::cuda::sm90 {

template <Format kFormat>
using Product = std::conditional_t<kFormat == Format::int8, int, float>;

template <Format kFormat, int kCount>
__device__ __forceinline__ void multiply_step(Product<kFormat> (&products)[kCount], uint2 a,
                                              uint2 b) {
  if constexpr (kFormat == Format::fp16) {
    multiply_fp16(products, a, b);
  } else {
    multiply_block(products, a, b);
  }
}

/// The tensor cores are the limit. A warpgroup waits for each half's product and scales it into its
/// sums while the other warpgroup's product runs.
template <Format kFormat>
struct WideScaledTile : WideTile {
  using WideTile::WideTile;

  Product<kFormat> products[kCount] = {};

  __device__ __forceinline__ void add(const Step& step) {
    const uint2 rows = rows_descriptor(step.stage);
    const float row_scale[2] = {step.row_scales[row(0)], step.row_scales[row(2)]};
    const float4 weights = kFormat == Format::fp16
                               ? make_float4(1, 1, 1, 1)
                               : *reinterpret_cast<const float4*>(step.weight_scales);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wgmma_fence();
      multiply_step<kFormat>(products, rows,
                             descriptor(step.stage.address() + half * kHalfOutputs * kPanelBytes));
      wgmma_commit_and_wait();
      pin(products);
      if (half == 1) step.slot.release();
      // Tying the scales to a product keeps ptxas from scaling between the wgmmas, where it stalls
      // them.
      const unsigned tie = core::bit_cast<unsigned>(products[0]) & opaque_zero();
      const float own[2] = {__uint_as_float(__float_as_uint(row_scale[0]) | tie),
                            __uint_as_float(__float_as_uint(row_scale[1]) | tie)};
      const float2 weight =
          half == 0 ? make_float2(weights.x, weights.y) : make_float2(weights.z, weights.w);
      const float scales[4] = {weight.x * own[0], weight.x * own[1], weight.y * own[0],
                               weight.y * own[1]};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[half][i] += scales[i / (kCount / 2) * 2 + i / 2 % 2] * static_cast<float>(products[i]);
      }
      pin(sums[half]);
    }
  }
};

/// Weight traffic is the limit.
template <Format kFormat, int kRows>
struct NarrowScaledTile : NarrowTile<kRows> {
  using NarrowTile<kRows>::NarrowTile;
  using NarrowTile<kRows>::kCount;

  Product<kFormat> products[2][kCount] = {};

  __device__ __forceinline__ void add(const Step& step) {
    wgmma_fence();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      multiply_step<kFormat>(products[set], this->weights_descriptor(step.stage, set),
                             this->rows_descriptor(step.stage));
    }
    float scales[2][kCount / 2];
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      const float weight =
          kFormat == Format::fp16 ? 1 : step.weight_scales[this->first_output(set) / kScaleRows];
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 pair = *reinterpret_cast<const float2*>(step.row_scales + this->row(i));
        scales[set][i / 2] = weight * pair.x;
        scales[set][i / 2 + 1] = weight * pair.y;
      }
    }
    pin(scales[0]);
    pin(scales[1]);
    wgmma_commit_and_wait();
    step.slot.release();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      pin(products[set]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        this->sums[set][i] += scales[set][i / 4 * 2 + i % 2] * static_cast<float>(products[set][i]);
      }
    }
  }
};

template <class F>
struct ScaledTiles {
  using Codes = F;
  static constexpr Arithmetic kArithmetic{F::kFormat, F::kFormat};
  using Heights = std::integer_sequence<int, 16, 32, 64, kTileRows>;
  template <int kRows>
  using Tile = std::conditional_t<kRows == kTileRows, WideScaledTile<F::kFormat>,
                                  NarrowScaledTile<F::kFormat, kRows>>;
};

}  // namespace octomoe::cuda::sm90
