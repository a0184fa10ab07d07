// Launching the general pipeline with its staged GEMM.
#include "cuda/general/pipeline.h"

#include "cuda/formats/lane_scales.h"
#include "cuda/general/combine.h"
#include "cuda/general/plan.h"
#include "cuda/general/staged/params.h"
#include "cuda/ops/ops.h"

namespace octomoe::cuda::general {
namespace {

bool has_four_bits(const core::Matrix& matrix) { return core::facts_of(matrix.format).bits == 4; }

bool is_read_in_place(const core::Batch& batch, const core::Layer& layer) {
  const core::Rows& x = batch.x;
  return x.values.dtype == DType::bf16 && x.values.is_aligned(16) && x.slab_rows == 0 &&
         batch.tokens * x.values.row_stride >> 32 == 0 && layer.hidden() % 128 == 0 &&
         !has_four_bits(layer.gate);
}

void multiply(const Queue& queue, const staged::Params& params, int tiles) {
  core::visit_format(params.halves[0].format, [&]<class F>(F) {
    if constexpr (F::kBits < 32 && F::kFormat != Format::fp16)
      staged::gemm<F>(queue, params, tiles);
  });
}

}  // namespace

void run_staged(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                std::byte* workspace) {
  core::Arena arena(workspace);
  Buffers buffers(arena, layer, batch.tokens, batch.top_k);
  core::Sorting& sorting = buffers.sorting;
  sorting.batch = batch;
  sorting.align = staged_tile_rows(layer, batch.tokens, batch.top_k);
  sort(queue, sorting, buffers.tiles);
  const bool in_place = is_read_in_place(batch, layer);
  if (!in_place) {
    convert(queue, {.source = batch.x,
                    .target = buffers.x,
                    .rows = batch.tokens,
                    .cols = layer.hidden(),
                    .interleaves = has_four_bits(layer.gate)});
  }
  const core::Layer laned = with_lane_scales(layer);
  const int tiles = sorting.length() / sorting.align;
  staged::Params params;
  params.activation = layer.activation;
  params.batch = batch;
  params.order = sorting.order;
  params.tiles = buffers.tiles;
  params.tile_rows = sorting.align;

  params.halves = {laned.gate, laned.up};
  params.gated = layer.activation.gated;
  params.source = in_place ? batch.x.values : buffers.x;
  params.slots_per_row = batch.top_k;
  params.target = buffers.h;
  params.interleaves = has_four_bits(layer.down);
  multiply(queue, params, tiles);

  params.down = true;
  params.halves = {laned.down, laned.down};
  params.gated = params.interleaves = false;
  params.source = buffers.h;
  params.slots_per_row = 1;
  params.target = buffers.partials;
  multiply(queue, params, tiles);
  combine(queue, layer, batch, buffers.partials);
}

}  // namespace octomoe::cuda::general
