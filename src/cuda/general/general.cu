// Planning and launching the general pipeline: sort, stage x, gate/up, down and combine.
#include "cuda/general/general.h"

#include "core/arena.h"
#include "core/backend.h"
#include "cuda/general/gemm.cuh"
#include "cuda/ops/ops.h"

namespace octomoe::cuda::general {
namespace {

constexpr int kCombineWarps = 4;

/// Adds each token's partial results in the order of its ids. A warp takes 256 columns of a row.
__global__ void __launch_bounds__(kCombineWarps* kWarp)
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

DType element_type(const core::Layer& layer) {
  return is_fp32(layer) || layer.has_only(Format::fp16) ? DType::fp32 : DType::bf16;
}

std::int64_t padded(int cols) { return core::round_up(cols, kTileOutputs); }

struct Buffers {
  core::Sorting sorting;
  core::Array x;
  core::Array h;
  core::Array partials;

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k) {
    const int slots = tokens * top_k;
    const int experts = layer.experts();
    sorting.subset = layer.subset;
    sorting.align = kTileRows;
    sorting.order = arena.take<int>(core::Sorting::length(slots, experts, kTileRows));
    sorting.starts = arena.take<int>(experts);
    sorting.counts = arena.take<int>(experts);
    sorting.segment_counts = arena.take<int>(core::kMaxSortSegments * experts);
    const auto take = [&, dtype = element_type(layer)](int rows, int cols) {
      return core::Array{arena.take<std::byte>(rows * padded(cols) * core::size_bytes(dtype)),
                         padded(cols), 1, dtype};
    };
    x = take(tokens, layer.hidden());
    h = take(slots, layer.intermediate());
    partials = take(slots, layer.hidden());
  }
};

void multiply(const Queue& queue, Params params, bool down) {
  const core::Layer& layer = params.layer;
  params.down = down;
  params.halves = {Half::of(down ? layer.down : layer.gate),
                   Half::of(down ? layer.down : layer.up)};
  params.columns = core::ceil_div<int>((down ? params.partials : params.h).row_stride,
                                       params.is_gated() ? kHalfOutputs : kTileOutputs);
  const auto with_mma =
      params.x.dtype == DType::fp32 ? gemm_kernel<float, true> : gemm_kernel<std::uint16_t, true>;
  queue.launch(is_fp32(layer) ? gemm_kernel<float, false> : with_mma,
               {params.tiles * params.columns, kThreads, sizeof(Shared<float>)}, params);
}

}  // namespace

bool is_fp32(const core::Layer& layer) {
  return layer.gate.format == Format::fp32 || layer.up.format == Format::fp32 ||
         layer.down.format == Format::fp32 || layer.precision == Precision::a8;
}

int max_chunk_tokens(const core::Layer& layer, int top_k) {
  const std::int64_t elements =
      (top_k + 1) * padded(layer.hidden()) + top_k * padded(layer.intermediate());
  return static_cast<int>(std::min<std::int64_t>(
      core::kMaxChunkBytes / elements / core::size_bytes(element_type(layer)),
      core::kMaxChunkSlots / top_k));
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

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
  queue.launch(combine_kernel, {core::ceil_div(warps, kCombineWarps), kCombineWarps * kWarp},
               params);
}

}  // namespace octomoe::cuda::general
