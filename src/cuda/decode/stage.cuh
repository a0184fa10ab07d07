// Staging activations that the decode GEMMs cannot read in place.
#pragma once

#include <cstdint>

#include "core/batch.h"
#include "cuda/dependency.cuh"
#include "cuda/octet.cuh"
#include "cuda/runtime.h"

namespace octomoe::cuda::decode {

struct Staging {
  core::Rows source;
  std::uint16_t* target;  ///< May be the source.
  int rows;
  int cols;
  int stride;
  bool round_to_fp8;
};

/// Rewrites rows as the GEMMs read them. With precision a8, it also rounds them to FP8's grid.
__global__ void __launch_bounds__(4 * kWarp) stage_kernel(const __grid_constant__ Staging job) {
  take_turn();
  const int pieces = core::ceil_div(job.stride, kWarpOctetCols);
  for_each_by_warp(job.rows * pieces, [&](int index) {
    const int row = index / pieces;
    const int col = index % pieces * kWarpOctetCols + lane_index() * 8;
    Octet values[1];
    load_octets(job.source.values, row, col, job.cols, values);
    float scale = 1;
    if (job.source.scales) {
      if (col < job.cols) scale = job.source.scales.at(row, col / core::kActivationBlock);
    } else if (job.round_to_fp8) {
      const QuantizedOctet quantized = quantize_block(values[0]);
      scale = quantized.scale;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[0][i] =
            core::fp8_to_float((i < 4 ? quantized.codes.x : quantized.codes.y) >> i % 4 * 8);
      }
    }
#pragma unroll
    for (float& value : values[0]) value *= scale;
    store_octet({job.target, job.stride, 1, DType::bf16}, row, col, job.stride, values[0]);
  });
}

inline void stage(const Queue& queue, const Staging& job) {
  const int warps = job.rows * core::ceil_div(job.stride, kWarpOctetCols);
  queue.launch(stage_kernel, {core::ceil_div(warps, 4), 4 * kWarp}, job);
}

}  // namespace octomoe::cuda::decode
