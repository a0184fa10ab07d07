#include "cuda/stream/pipeline.h"

#include "cuda/formats/lane_scales.h"
#include "cuda/ops/ops.h"

namespace octomoe::cuda::stream {
namespace {

template <Arch kArch>
void launch_both(const Call& call) {
  int room = 0;
  core::visit_format(call.layer.gate.format, [&]<class F>(F) {
    if constexpr (F::kBits < 32) room = Kernels<F, kArch>::gate_up(call);
  });
  core::visit_format(call.layer.down.format, [&]<class F>(F) {
    if constexpr (F::kBits < 32) Kernels<F, kArch>::down(call, room);
  });
}

}  // namespace

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace, const core::Routing* routing, const core::Block* block) {
  const core::Layer laned = with_lane_scales(layer);
  core::Arena arena(workspace);
  const Buffers buffers(arena, layer, batch.tokens, batch.top_k);
  core::Array x = batch.x.values;
  const DType dtype =
      layer.gate.format == Format::fp16 && x.dtype == DType::fp16 ? DType::fp16 : DType::bf16;
  if (x.dtype != dtype || !x.is_aligned(16) || batch.x.slab_rows != 0) {
    x = {buffers.x, buffers.x_stride, 1, dtype};
    convert(queue, {batch.x, x, batch.tokens, layer.hidden()});
  }
  const Call call{queue, laned, batch, buffers, find_runs(laned), x, routing, block};
  switch (queue.gpu().arch) {
    case Arch::sm80: return launch_both<Arch::sm80>(call);
    case Arch::sm90: return launch_both<Arch::sm90>(call);
  }
}

}  // namespace octomoe::cuda::stream
