// Routing, by the rules of core/routing.h. One warp takes one token.
//
// Lane l owns experts l, l + 32 and so on, whose scores and ranks are in shared memory. Each of the
// top_k rounds is two warp reductions, after which the winner's owner finds its next best.
// Latency is the limit: at small batches this kernel stands between the logits and the weights.
#include "cuda/dependency.cuh"
#include "cuda/kernels.h"
#include "cuda/warp.cuh"

namespace octomoe::cuda {
namespace {

constexpr int kMaxWarps = 4;

struct Best {
  std::uint32_t rank = core::kExcluded;
  int index = 0;
};

/// The first of the highest ranks among this lane's entries.
__device__ Best own_best(const std::uint32_t* ranks, int count) {
  Best best;
#pragma unroll 4
  for (int index = lane_index(); index < count; index += kWarp) {
    if (ranks[index] > best.rank) best = {ranks[index], index};
  }
  return best;
}

/// Calls chosen(k, index) in every lane for the `wanted` highest ranks, and excludes them.
template <class Chosen>
__device__ void take_best(std::uint32_t* ranks, int count, int wanted, Chosen chosen) {
  Best best = own_best(ranks, count);
  for (int k = 0; k < wanted; ++k) {
    const std::uint32_t top = __reduce_max_sync(kAllLanes, best.rank);
    const int winner = __reduce_min_sync(kAllLanes, best.rank == top ? best.index : count);
    chosen(k, winner);
    if (winner % kWarp == lane_index()) {
      ranks[winner] = core::kExcluded;
      best = own_best(ranks, count);
    }
  }
}

/// Copies a row of any float type. Loads of one known type are all in flight together.
__device__ void load_row(const core::Array& array, int row, int count, float* values) {
  const auto load_as = [&](DType dtype) {
#pragma unroll 8
    for (int index = lane_index(); index < count; index += kWarp) {
      values[index] = core::load_float(array.data, dtype, array.index(row, index));
    }
  };
  switch (array.dtype) {
    case DType::fp32: return load_as(DType::fp32);
    case DType::bf16: return load_as(DType::bf16);
    default: return load_as(array.dtype);
  }
}

/// Turns the logits in `scores` into scores, and the biases in `keys` into keys.
__device__ void score_experts(const core::Routing& routing, float* scores, float* keys) {
  const int lane = lane_index();
  const bool softmax = routing.score == Score::softmax;
  float largest = -INFINITY;
  if (softmax) {
    for (int e = lane; e < routing.experts; e += kWarp) largest = fmaxf(largest, scores[e]);
    largest = max_over_lanes<kWarp>(largest);
  }
  float sum = 0;
#pragma unroll 4
  for (int e = lane; e < routing.experts; e += kWarp) {
    scores[e] = core::raw_score(routing.score, scores[e], largest);
    sum += scores[e];
  }
  const float factor = softmax ? 1.0F / sum_over_warp(sum) : 1.0F;
#pragma unroll 4
  for (int e = lane; e < routing.experts; e += kWarp) {
    scores[e] = __fmul_rn(scores[e], factor);  // Not fused into the sum below.
    keys[e] = routing.bias ? scores[e] + keys[e] : scores[e];
  }
}

/// Leaves kExcluded in `group_ranks` for the groups that stay.
__device__ void choose_groups(const core::Routing& routing, const float* keys,
                              std::uint32_t* group_ranks) {
  const int size = routing.experts / routing.groups;
  __syncwarp();  // The keys of a group come from all the lanes.
  for (int group = lane_index(); group < routing.groups; group += kWarp) {
    core::GroupKeys best;
#pragma unroll 8
    for (int i = 0; i < size; ++i) best.add(keys[group * size + i]);
    group_ranks[group] = core::rank_of(best.score(routing.group_score, size));
  }
  take_best(group_ranks, routing.groups, routing.top_groups, [](int, int) {});
  __syncwarp();
}

__host__ __device__ int shared_words(const core::Routing& routing) {
  return 2 * routing.experts + routing.groups;
}

__global__ void __launch_bounds__(kMaxWarps* kWarp, 1)
    route_kernel(const __grid_constant__ core::Routing routing) {
  extern __shared__ float shared[];
  float* scores = shared + warp_index() * shared_words(routing);
  float* keys = scores + routing.experts;
  auto* ranks = reinterpret_cast<std::uint32_t*>(keys);
  std::uint32_t* group_ranks = ranks + routing.experts;
  const int lane = lane_index();
  take_turn();

  for_each_by_warp(routing.tokens, [&](int token) {
    if (routing.bias) {
      const core::Array bias{routing.bias.data, 0, routing.bias.row_stride, routing.bias.dtype};
      load_row(bias, 0, routing.experts, keys);
    }
    load_row(routing.logits, token, routing.experts, scores);
    score_experts(routing, scores, keys);

    const bool grouped = routing.top_groups < routing.groups;
    const int group_size = routing.experts / routing.groups;
    if (grouped) choose_groups(routing, keys, group_ranks);
#pragma unroll 4
    for (int e = lane; e < routing.experts; e += kWarp) {
      const bool dropped = grouped && group_ranks[e / group_size] != core::kExcluded;
      keys[e] = __uint_as_float(dropped ? core::kExcluded : core::rank_of(keys[e]));
    }
    __syncwarp();  // Every lane reads the winners' scores, and the keys are now ranks.

    static_assert(core::kMaxTopK <= 2 * kWarp);
    int ids[2] = {};
    float sum = 0;
    take_best(ranks, routing.experts, routing.top_k, [&](int k, int expert) {
      sum += scores[expert];
      if (k == lane) ids[0] = expert;
      if (k == lane + kWarp) ids[1] = expert;
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int k = lane + i * kWarp;
      if (k >= routing.top_k) continue;
      routing.ids.set_int(token, k, ids[i]);
      if (routing.ids_copy) routing.ids_copy.set_int(token, k, ids[i]);
      routing.weights.set(token, k, routing.weight(scores[ids[i]], sum));
    }
    __syncwarp();  // The next token overwrites the scores.
  });
}

}  // namespace

void route(const Queue& queue, const core::Routing& routing) {
  const std::size_t warp_bytes = shared_words(routing) * sizeof(float);
  const int warps = warp_bytes * kMaxWarps <= 48 << 10 ? kMaxWarps : 1;
  queue.launch(
      route_kernel,
      {core::ceil_div<std::int64_t>(routing.tokens, warps), warps * kWarp, warps * warp_bytes},
      routing);
}

}  // namespace octomoe::cuda
