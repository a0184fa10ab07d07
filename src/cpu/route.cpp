// Routing on the CPU, by the rules of core/routing.h.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cpu/steps.h"

namespace octomoe::cpu {
namespace {

/// Fewer logits than this are not worth waking the other threads for.
constexpr std::int64_t kParallelLogits = 4096;

/// The index of the first of the highest ranks, which it then excludes.
int take_best(std::uint32_t* ranks, int count) {
  std::uint32_t* best = std::max_element(ranks, ranks + count);
  *best = core::kExcluded;
  return static_cast<int>(best - ranks);
}

void score_experts(const core::Routing& routing, int token, float* scores) {
  float largest = -INFINITY;
  for (int e = 0; e < routing.experts; ++e) {
    scores[e] = routing.logits.at(token, e);
    largest = std::max(largest, scores[e]);
  }
  float sum = 0;
  for (int e = 0; e < routing.experts; ++e) {
    scores[e] = core::raw_score(routing.score, scores[e], largest);
    sum += scores[e];
  }
  if (routing.score != Score::softmax) return;
  for (int e = 0; e < routing.experts; ++e) scores[e] /= sum;
}

/// `scores` has room for the experts, and `ranks` for the experts and then the groups.
void route_token(const core::Routing& routing, int token, float* scores, std::uint32_t* ranks) {
  std::uint32_t* group_ranks = ranks + routing.experts;
  score_experts(routing, token, scores);

  const int size = routing.experts / routing.groups;
  for (int group = 0; group < routing.groups; ++group) {
    core::GroupKeys keys;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      const float key = routing.bias ? scores[e] + routing.bias.at(e) : scores[e];
      ranks[e] = core::rank_of(key);
      keys.add(key);
    }
    group_ranks[group] = core::rank_of(keys.score(routing.group_score, size));
  }
  for (int kept = 0; kept < routing.top_groups; ++kept) take_best(group_ranks, routing.groups);
  for (int e = 0; e < routing.experts; ++e) {
    if (group_ranks[e / size] != core::kExcluded) ranks[e] = core::kExcluded;
  }

  std::array<int, core::kMaxTopK> ids{};
  float sum = 0;
  for (int k = 0; k < routing.top_k; ++k) {
    ids[k] = take_best(ranks, routing.experts);
    sum += scores[ids[k]];
  }
  for (int k = 0; k < routing.top_k; ++k) {
    const int id = routing.is_padding(token) ? -1 : ids[k];
    routing.ids.set_int(token, k, id);
    if (routing.ids_copy) routing.ids_copy.set_int(token, k, id);
    routing.weights.set(token, k, routing.weight(scores[ids[k]], sum));
  }
}

}  // namespace

void route(const core::Routing& routing, int threads) {
  const bool parallel = std::int64_t{routing.tokens} * routing.experts >= kParallelLogits;
  const int team = parallel ? threads : 1;
  // On the heap, for threads with small stacks. A cache line lies between the threads' parts.
  const std::size_t stride = routing.experts + routing.groups + kLineWords;
  std::vector<float> scores(team * stride);
  std::vector<std::uint32_t> ranks(team * stride);
#pragma omp parallel for num_threads(team)
  for (int token = 0; token < routing.tokens; ++token) {
    const std::size_t own = omp_get_thread_num() * stride;
    route_token(routing, token, &scores[own], &ranks[own]);
  }
}

}  // namespace octomoe::cpu
