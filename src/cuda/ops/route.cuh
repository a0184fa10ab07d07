// What the routing kernel shares with the decode kernel that routes its own batch, so that both
// give the same bits.
#pragma once

#include "core/layer.h"
#include "cuda/ops/route.h"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {

/// What stands for a score with ranks_logits. A NaN is chosen, and so spoils the token's weights.
__device__ __forceinline__ float ranked_logit(float logit) { return fminf(logit, INFINITY); }

/// One warp writes a token's ids and weights, given all its scores and its best experts in order.
__device__ __forceinline__ void store_choice(const core::Routing& routing, int token,
                                             bool is_padding, const float* scores,
                                             const int* chosen) {
  const auto score = [&](int k) {
    const float own = scores[chosen[k]];
    return ranks_logits(routing) ? core::raw_score(Score::softmax, own, scores[chosen[0]]) : own;
  };
  static_assert(core::kMaxTopK == 2 * kWarp);
  const int lane = lane_index();
  float own = lane < routing.top_k ? score(lane) : 0;
  const float further = lane + kWarp < routing.top_k ? score(lane + kWarp) : 0;
  const float sum = sum_over_warp(__fadd_rn(own, further));
#pragma unroll 1
  for (int k = lane; k < routing.top_k; k += kWarp, own = further) {
    const int id = is_padding ? -1 : chosen[k];
    routing.ids.set_int(token, k, id);
    if (routing.ids_copy) routing.ids_copy.set_int(token, k, id);
    routing.weights.set(token, k, routing.weight(own, sum));
  }
}

}  // namespace octomoe::cuda
