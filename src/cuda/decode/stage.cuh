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
  bool rounds;  ///< For precision a8: to the grid of `format`.
  Format format;
};

/// Rewrites rows as the GEMMs read them.
__global__ void __launch_bounds__(4 * kWarp) stage_kernel(const __grid_constant__ Staging job) {
  take_turn();
  const int pieces = core::ceil_div(job.stride, kWarpOctetCols);
  for_each_by_warp(job.rows * pieces, [&](int index) {
    const int row = index / pieces;
    const int col = index % pieces * kWarpOctetCols + lane_index() * 8;
    Octet values[1];
    load_octets(job.source.values, row, col, job.cols, values);
    const bool scaled = job.source.scales && col < job.cols;
    const float given = scaled ? job.source.scales.at(row, col / core::kActivationBlock) : 1;
    float largest = 0;
#pragma unroll
    for (float& value : values[0]) largest = fmaxf(largest, fabsf(value *= given));
    if (job.rounds) {
      const float scale =
          core::activation_scale(job.format, max_over_lanes<core::kActivationBlock / 8>(largest));
      const float factor = core::fp8_inverse_scale(scale);
#pragma unroll
      for (float& value : values[0])
        value = core::round_activation(job.format, value * factor) * scale;
    }
    store_octet({job.target, job.stride, 1, DType::bf16}, row, col, job.stride, values[0]);
  });
}

inline void stage(const Queue& queue, const Staging& job) {
  const int warps = job.rows * core::ceil_div(job.stride, kWarpOctetCols);
  queue.launch(stage_kernel, {core::ceil_div(warps, 4), 4 * kWarp}, job);
}

}  // namespace octomoe::cuda::decode
