// Both GEMMs of the layer in one persistent, warp-specialised kernel, on wgmma.
//
//   gate/up  h[r, :] = act(x[token of r] * gate[e]^T, x[token of r] * up[e]^T)
//   down     partials[r, :] = h[r] * down[e]^T            for the sorted rows r of expert e
//
// A tile is up to 128 rows of one expert times 256 weight rows: 128 each of gate and up, or 256 of
// down. The tile's form follows from its own row count, so an expert's remainder costs little.
//
// When experts fill several row tiles, blocks work in clusters of two that share their weights:
// see placement.h.
//
// warp 0       claims and describes items    scheduler.cuh
// warp 1       publishes finished items      scheduler.cuh
// warps 2-3    load                          loader.cuh
// warps 4-11   multiply                      scaled_tiles.cuh or bf16_tiles.cuh, epilogue.cuh
//
// The same warps also combine finished bands of outputs: see order.h and combine_item.cuh.
#pragma once

#include "cuda/ptx/pdl.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/loader.cuh"
#include "cuda/sm90/scheduler.cuh"

namespace octomoe::cuda::sm90 {

inline constexpr int kThreads = 3 * kGroupThreads;
inline constexpr int kHelperRegisters = 56;
inline constexpr int kMathRegisters = 224;

template <class Tiles, int kRows>
__device__ __forceinline__ void multiply_item(const GemmParams& params, Shared& shared,
                                              const Item& item, int warp, Ring<kStages>& stages) {
  using Tile = Tiles::template Tile<kRows>;
  constexpr int kSteps = stage_steps({Tiles::kFormat, Tiles::kA8}, kRows);
  const int steps = uniform(item.steps);
  const int output_tiles = uniform(item.output_tiles);
  const auto phase = static_cast<Phase>(uniform(static_cast<int>(item.phase)));
  const auto multiply = [&](Tile& tile, int output_tile) __attribute__((always_inline)) {
    stages.count = uniform(stages.count);
#pragma unroll 1
    for (int step = 0; step < steps; step += kSteps, stages.advance()) {
      const unsigned stage = stages.index();
      shared.stage_full[stage].wait(stages.filled());
      tile.add({shared.stages[stage], shared.row_scales[stage],
                item.weight_scales[Tiles::kA8 ? output_tile * steps + step : 0],
                shared.stage_empty[stage], step + 1 < steps});
    }
    if constexpr (requires { tile.complete(); }) tile.complete();
    finish_tile<Tiles>(params, shared, item, output_tile, tile);
  };
  if constexpr (requires { requires Tile::kStartsEarly; }) {
    Tile next({params, item, phase, 0, warp});
    for (int output_tile = 0; output_tile < output_tiles; ++output_tile) {
      Tile tile = next;
      next = Tile({params, item, phase, min(output_tile + 1, output_tiles - 1), warp});
      multiply(tile, output_tile);
    }
  } else {
    for (int output_tile = 0; output_tile < output_tiles; ++output_tile) {
      Tile tile({params, item, phase, output_tile, warp});
      multiply(tile, output_tile);
    }
  }
}

template <class Tiles>
__device__ __forceinline__ void multiply_items(const GemmParams& params, Shared& shared, int warp) {
  constexpr bool kDoubles = Arithmetic{Tiles::kFormat, Tiles::kA8}.doubles_steps();
  const int widest_narrow = params.layer.batch_invariant ? 0 : kMaxNarrowRows;
  Ring<kStages> stages;
  for (Ring<kItems> items;; items.advance()) {
    shared.item_ready[items.index()].wait(items.filled());
    const Item& item = shared.items[items.index()];
    const auto phase = static_cast<Phase>(uniform(static_cast<int>(item.phase)));
    const int rows = uniform(phase == Phase::stop ? 0 : item.rows);
    if (phase == Phase::combine) {
      combine_item<Tiles::kFormat>(params, shared, item, warp, stages);
    } else if (rows > widest_narrow) {
      multiply_item<Tiles, kTileRows>(params, shared, item, warp, stages);
    } else if (rows > kMaxDoubledRows ||
               (kDoubles && rows > 0 && !may_double_steps(params, rows))) {
      multiply_item<Tiles, kMaxNarrowRows>(params, shared, item, warp, stages);
    } else if (rows > 16 || (Tiles::kStagesScales && rows > 0 && !params.stages_scales)) {
      multiply_item<Tiles, kMaxDoubledRows>(params, shared, item, warp, stages);
    } else if (rows > (Tiles::kStagesScales ? kWarpRows : 0)) {
      multiply_item<Tiles, 16>(params, shared, item, warp, stages);
    } else if constexpr (Tiles::kStagesScales) {
      if (rows > 0) multiply_item<Tiles, kWarpRows>(params, shared, item, warp, stages);
    }
    shared.item_done[items.index()].arrive_as_warp();
    if (phase == Phase::stop) return;
  }
}

template <class Tiles>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(1024) std::uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init_barriers();
  if (warp == 1 && lane_index() < 3) tma_prefetch_descriptor(params.operands[lane_index()].map);
  __syncthreads();
  if (params.schedule.cluster_blocks == 2) sync_cluster();  // Both blocks' barriers exist.
  pdl_wait_and_trigger();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kHelperRegisters));
    if (warp == 0) {
      schedule_items<Tiles::kA8>(params, shared);
    } else if (warp >= 2) {
      load_items<Tiles>(params, shared, warp - 2);
    } else if (lane_index() == 0) {
      publish_items(params, shared);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    multiply_items<Tiles>(params, shared, warp - 4);
    // Neither block leaves while the other may still address it.
    if (params.schedule.cluster_blocks == 2) sync_cluster();
  }
}

template <class Tiles>
void gemm(const Queue& queue, const GemmParams& params) {
  const int cluster = params.schedule.cluster_blocks;
  queue.launch(gemm_kernel<Tiles>,
               {queue.sms() / cluster * cluster, kThreads, sizeof(Shared), cluster}, params);
}

}  // namespace octomoe::cuda::sm90
