// How values are written between the pipeline's steps.
#pragma once

#include "cuda/rows/quartet.cuh"
#include "cuda/sorted/params.h"

namespace octomoe::cuda::sorted {

/// Gives each step of a block of activations the block's scale.
template <Format kFormat>
__device__ __forceinline__ void store_scale(const Activations& target, int row, int block,
                                            float scale) {
  constexpr int kSteps = kFormat == Format::fp16 ? 2 : 1;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    target.scales[row * target.scale_row_stride +
                  (kSteps * block + step) * target.scale_step_stride] = scale;
  }
}

template <Format kFormat>
__device__ __forceinline__ void store_quantized(const Activations& target, int row, unsigned col,
                                                const QuantizedOctet<kFormat>& octet) {
  reinterpret_cast<OctetCodes<kFormat>*>(target.codes + row * target.stride)[col / 8] = octet.codes;
  if (col % kStepCols == 0) store_scale<kFormat>(target, row, col / kStepCols, octet.scale);
}

/// Four partial results: a quartet if the weights are FP16, and otherwise BF16.
template <Format kFormat>
__device__ __forceinline__ uint2 pack_partials(float first, float second, float third,
                                               float fourth) {
  if (kFormat == Format::fp16) return pack_quartet(first, second, third, fourth);
  return make_uint2(pack_bf16(first, second), pack_bf16(third, fourth));
}

template <Format kFormat>
__device__ __forceinline__ void unpack_partials(uint4 bits, Octet& values) {
  if constexpr (kFormat == Format::fp16) {
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      const float4 four =
          unpack_quartet(first == 0 ? make_uint2(bits.x, bits.y) : make_uint2(bits.z, bits.w));
      values[first] = four.x, values[first + 1] = four.y;
      values[first + 2] = four.z, values[first + 3] = four.w;
    }
  } else {
    unpack(bits, DType::bf16, values);
  }
}

}  // namespace octomoe::cuda::sorted
