// Either GEMM of the general pipeline, for weights whose rows are aligned 16-byte words.
//
//   gate/up  h[slot, :] = act(x[token] * gate[e]^T, x[token] * up[e]^T)
//   down     partials[slot, :] = h[slot] * down[e]^T
//
//   global --cp.async--> a ring of 2 to 4 stages --> expand in registers --> mma.sync --> global
//
// One persistent block on each multiprocessor takes items in turn. An item is up to 128 slots of
// one expert times two halves of 128 weight rows, and a step is 64 bytes of each weight row. All
// eight warps both copy and multiply, and even a short tile keeps them all busy. A row's sums do
// not depend on the tile that it is in.
//
// With few rows the limit is reading the weights, or on Hopper expanding four-bit ones. With many
// it is the tensor cores, or on Hopper shared memory, which every warp reads for itself.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/general/staged/bf16_tile.cuh"
#include "cuda/general/staged/epilogue.cuh"
#include "cuda/general/staged/expanding_tile.cuh"
#include "cuda/general/staged/fetcher.cuh"

namespace octomoe::cuda::general::staged {

template <class Step>
constexpr int stage_bytes(int tile_rows) {
  return kWeightBytes + tile_rows * Step::kRowWords * 16;
}

template <class Step>
constexpr int ring_depth(int shared_bytes, int tile_rows) {
  return std::min<int>((shared_bytes - sizeof(SlotLists)) / stage_bytes<Step>(tile_rows),
                       int{kMaxDepth});
}

/// Calls visit(the rows that a tile of `rows` is padded to, as a constant).
template <int kLeastRows, int kMostRows, class Visit>
__device__ __forceinline__ void visit_height(int rows, Visit visit) {
  if (kLeastRows == 16 && rows <= 16) return visit(std::integral_constant<int, kLeastRows>{});
  if (rows <= 32) return visit(std::integral_constant<int, 32>{});
  if (rows <= 64) return visit(std::integral_constant<int, 64>{});
  if (rows <= 96 || kMostRows == 96) return visit(std::integral_constant<int, 96>{});
  visit(std::integral_constant<int, kMostRows>{});
}

/// Waits for this thread's copies of the oldest stage.
template <class Step>
__device__ __forceinline__ void wait_for_oldest(int depth) {
  constexpr int kLeastDepth = ring_depth<Step>(kSm80SharedBytes, Step::kMostRows);
  static_assert(kLeastDepth >= 2 && kMaxDepth == 4);
  if (kLeastDepth <= 2 && depth == 2) return cp_async_wait<0>();
  if (kLeastDepth <= 3 && depth == 3) return cp_async_wait<1>();
  cp_async_wait<2>();
}

template <class Step>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::uint8_t memory[];
  auto& lists = *reinterpret_cast<SlotLists*>(memory);
  const std::uint32_t ring = shared_address(memory + sizeof(SlotLists));
  const int items = *params.tiles.count * params.columns;
  if (blockIdx.x >= items) return;

  Fetcher<Step> fetcher(params, lists, items);
  int unfetched = 0;  // The steps of the fetcher's item.
  std::uint32_t oldest = ring;
  std::uint32_t free = ring;
#pragma unroll 1
  for (int stage = 1; stage < params.depth; ++stage, --unfetched, free += params.stage_bytes) {
    if (unfetched == 0) fetcher.start_item(), unfetched = params.steps;
    fetcher.fetch(free, 0, Fetcher<Step>::kCopies);
  }
  LaneScales<Step> scales(params);
  scales.start(fetcher.item(0));
  using Tile = std::conditional_t<Step::kExpands, ExpandingTile<Step>, Bf16Tile<Step>>;
  Tile tile;

  // Each height is a loop of its own, in which ptxas hides all else behind the products.
  const auto multiply = [&]<int kRows>(std::integral_constant<int, kRows>, int steps) {
    // A step's last products wait until after the next barrier. They keep the tensor cores busy
    // while every warp's first loads are on their way.
    typename Tile::template Operands<kRows> deferred;
    const auto add_step = [&](const auto&... expanders) {
      wait_for_oldest<Step>(params.depth);
      __syncthreads();  // The oldest stage is complete, and every warp has read the one before.
      const auto fetch = [&](int first, int end) { fetcher.fetch(free, first, end); };
      tile.template add<Fetcher<Step>::kCopies>(oldest, deferred, fetch, expanders...);
    };
#pragma unroll 1
    do {
      if constexpr (Step::kExpands) {
        typename LaneScales<Step>::Expanders expanders;
        scales.take(expanders, [&](int own, float by) { tile.rescale(deferred, own, by); });
        add_step(expanders);
      } else {
        add_step();
      }
      free = oldest;
      oldest += params.stage_bytes;
      if (oldest == ring + params.depth * params.stage_bytes) oldest = ring;
    } while (--steps > 0);
    tile.multiply(deferred);
  };

#pragma unroll 1
  for (unsigned count = 0; blockIdx.x + count * gridDim.x < items; ++count) {
    const int rows = fetcher.item(count).tile.rows();
    tile.clear();
#pragma unroll 1
    for (int left = params.steps; left > 0;) {
      if (unfetched == 0) fetcher.start_item(), unfetched = params.steps;
      const int steps = min(left, unfetched);
      visit_height<Tile::kLeastRows, Step::kMostRows>(
          rows, [&](auto height) { multiply(height, steps); });
      left -= steps;
      unfetched -= steps;
    }
    const float rests[] = {scales.rest(0), scales.rest(1), scales.rest(2), scales.rest(3)};
    if (blockIdx.x + (count + 1) * gridDim.x < items) scales.start(fetcher.item(count + 1));
    const Item item = fetcher.item(count);
#pragma unroll
    for (int set = 0; set < Tile::kSets; ++set) {
      Epilogue<typename Step::Codes, Tile>(params, item, set, lists[count % kSlotLists], rests)
          .store(tile.sets[set]);
    }
  }
  cp_async_wait_all();
}

template <class Step>
void launch(const Queue& queue, Params params, int tiles) {
  params.columns =
      core::ceil_div<int>(params.target.row_stride, (params.gated ? 1 : 2) * kHalfRows);
  params.steps = core::ceil_div(params.halves[0].cols, Step::kCols);
  params.stage_bytes = stage_bytes<Step>(params.tile_rows);
  params.depth = ring_depth<Step>(queue.gpu().shared_bytes, params.tile_rows);
  queue.launch(gemm_kernel<Step>,
               {std::min(tiles * params.columns, queue.sms()), kThreads,
                sizeof(SlotLists) + params.depth * params.stage_bytes},
               params);
}

template <class F>
void gemm(const Queue& queue, Params params, int tiles) {
  if (params.halves[0].zeros.data == nullptr) return launch<Step<F, false>>(queue, params, tiles);
  launch<Step<F, F::kZero != 0>>(queue, params, tiles);
}

}  // namespace octomoe::cuda::general::staged
