// Launching the general pipeline: sort, convert x, gate/up, down and combine.
#include "cuda/general/pipeline.h"

#include "cuda/general/combine.h"
#include "cuda/general/gemm.cuh"
#include "cuda/ops/ops.h"

namespace octomoe::cuda::general {
namespace {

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
  combine(queue, layer, batch, buffers.partials);
}

}  // namespace octomoe::cuda::general
