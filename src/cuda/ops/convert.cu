// Converting activations that the stream and general GEMMs cannot read in place.
#include "cuda/ops/ops.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/rows/octet.cuh"

namespace octomoe::cuda {
namespace {

__global__ void __launch_bounds__(4 * kWarp)
    convert_kernel(const __grid_constant__ Conversion job) {
  pdl_wait_and_trigger();
  const int stride = static_cast<int>(job.target.row_stride);
  const int pieces = core::ceil_div(stride + job.lead, kWarpOctetCols);
  for_each_by_warp(job.rows * pieces, [&](int index) {
    const int row = index / pieces;
    const int own = index % pieces * kWarpOctetCols + lane_index() * 8 - job.lead;
    const int col = own < 0 ? stride : own;
    Octet values[1];
    const core::Rows source = job.source.from_row(row);
    load_octets(source.values, 0, col, job.cols, values);
    const bool scaled = source.scales && col < job.cols;
    const float given = scaled ? source.scales.at(0, col / core::kActivationBlock) : 1;
#pragma unroll
    for (float& value : values[0]) value *= given;
    if (job.rounds) round_block(values[0], job.format);
    Octet ordered;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      ordered[i] = job.interleaves ? values[0][i / 2 + i % 2 * 4] : values[0][i];
    store_octet(job.target, row, col, stride, ordered);
  });
}

}  // namespace

void convert(const Queue& queue, const Conversion& job) {
  const int warps =
      job.rows * core::ceil_div<int>(job.target.row_stride + job.lead, kWarpOctetCols);
  queue.launch_with_pdl(convert_kernel, {core::ceil_div(warps, 4), 4 * kWarp}, job);
}

}  // namespace octomoe::cuda
