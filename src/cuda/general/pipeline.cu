// Launching the general pipeline: sort, convert x, gate/up, down and combine.
#include "cuda/general/pipeline.h"

#include "cuda/general/gemm.cuh"
#include "cuda/ops/ops.h"

namespace octomoe::cuda::general {
namespace {

constexpr int kCombineWarps = 4;

/// Adds each token's partial results in the order of its ids. A warp takes 256 columns of a row.
__global__ void __launch_bounds__(kCombineWarps* kWarp, 6)
    combine_kernel(const __grid_constant__ Params params) {
  const core::Batch& batch = params.batch;
  const int hidden = params.layer.hidden();
  const int pieces = core::ceil_div(hidden, kWarpOctetCols);
  const int terms = batch.combine ? int{batch.top_k} : 1;
  pdl_wait_and_trigger();
  for_each_by_warp(batch.out_rows() * pieces, [&](int index) {
    const int row = index / pieces;
    const int col = index % pieces * kWarpOctetCols + lane_index() * 8;
    const bool live = batch.top_k.quotient(row * terms) < batch.live();
    Octet sums = {};
    for (int slot = row * terms; live && slot < (row + 1) * terms; ++slot) {
      if (params.expert_of(slot) < 0) {
        if (batch.leaves_skipped) return;
        continue;
      }
      Octet values[1];
      load_octets(params.partials, slot, col, hidden, values);
      const float weight = params.factors(slot).output;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += weight * values[0][i];
    }
    Octet results[1] = {};
    if (batch.add && live) load_octets(batch.add, row, col, hidden, results);
#pragma unroll
    for (int i = 0; i < 8; ++i) results[0][i] += sums[i] * batch.scale;
    store_octet(batch.out, row, col, hidden, results[0]);
  });
}

void multiply(const Queue& queue, Params params, bool down) {
  const core::Layer& layer = params.layer;
  params.down = down;
  params.halves = {Half::of(down ? layer.down : layer.gate),
                   Half::of(down ? layer.down : layer.up)};
  params.columns = core::ceil_div<int>((down ? params.partials : params.h).row_stride,
                                       params.is_gated() ? kHalfOutputs : kTileOutputs);
  const auto with_mma =
      params.x.dtype == DType::fp32 ? gemm_kernel<float, true> : gemm_kernel<std::uint16_t, true>;
  queue.launch_with_pdl(is_fp32(layer) ? gemm_kernel<float, false> : with_mma,
                        {params.tiles * params.columns, kThreads, sizeof(Shared<float>)}, params);
}

}  // namespace

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace) {
  core::Arena arena(workspace);
  Buffers buffers(arena, layer, batch.tokens, batch.top_k);
  buffers.sorting.batch = batch;
  const Params params{.layer = layer,
                      .batch = batch,
                      .order = buffers.sorting.order,
                      .tiles = buffers.sorting.length() / kTileRows,
                      .x = buffers.x,
                      .h = buffers.h,
                      .partials = buffers.partials};
  sort(queue, buffers.sorting);
  convert(queue, {batch.x, buffers.x, batch.tokens, layer.hidden(),
                  layer.rounds(batch.x.values.dtype), layer.down.format});
  multiply(queue, params, false);
  if (layer.precision == Precision::a8) {
    convert(queue, {{buffers.h},
                    buffers.h,
                    batch.slots(),
                    layer.intermediate(),
                    true,
                    layer.down.format,
                    layer.h_lead()});
  }
  multiply(queue, params, true);
  const int warps = batch.out_rows() * core::ceil_div(layer.hidden(), kWarpOctetCols);
  queue.launch_with_pdl(combine_kernel,
                        {core::ceil_div(warps, kCombineWarps), kCombineWarps * kWarp}, params);
}

}  // namespace octomoe::cuda::general
