// The checked description of a routing step, and the rules that every back end shares.
//
// An expert's key is its score plus its bias. With groups, consecutive experts form `groups` equal
// groups, each ranked by its best key or the sum of its best two, and only the best `top_groups`
// take part. The `top_k` best keys win, ties going to the lowest index. Their weights are the
// scores without the bias, summed best first.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/element.h"
#include "core/portable.h"
#include "octomoe/router.h"

namespace octomoe::core {

struct Routing {
  Array logits;    ///< [tokens, experts].
  Array bias;      ///< [experts], or absent.
  Array padding;   ///< [tokens] bytes, or absent.
  Array ids;       ///< [tokens, top_k], written.
  Array ids_copy;  ///< Written likewise, or absent.
  Array weights;   ///< [tokens, top_k], written.
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  int groups = 1;
  int top_groups = 1;
  int max_sms = 0;  ///< 0 is no limit.
  float scale = 1;
  Score score = Score::softmax;
  GroupScore group_score = GroupScore::top2;
  bool renormalize = true;
  bool precedes_experts = false;  ///< Whether the same call goes on to run the experts.

  /// Whether the token only fills up the batch. Its ids are then -1.
  [[nodiscard]] OCTOMOE_INLINE bool is_padding(int token) const {
    return padding && *static_cast<const std::uint8_t*>(padding.address(token)) != 0;
  }

  /// The weight of a chosen expert, given the sum of all the chosen scores.
  [[nodiscard]] OCTOMOE_INLINE float weight(float chosen_score, float sum) const {
    return (renormalize ? chosen_score / (sum + 1e-20F) : chosen_score) * scale;
  }
};

/// The product that makes the logits.
struct Projection {
  Array x;       ///< [tokens, hidden].
  Array weight;  ///< [experts, hidden].
  Array bias;    ///< [experts], or absent.
  Array logits;  ///< [tokens, experts], written.
  int tokens = 0;
  int experts = 0;
  int hidden = 0;
  bool at_any_size = false;  ///< Even where a library's GEMM is faster.
  bool batch_invariant = false;
};

/// A logit's score. For softmax, `largest` is the row's largest logit, and the caller divides the
/// results by their sum.
OCTOMOE_INLINE float raw_score(Score score, float logit, float largest) {
  switch (score) {
    case Score::softmax: return expf(logit - largest);
    case Score::sigmoid: return 1.0F / (1.0F + expf(-logit));
    case Score::sqrt_softplus: return sqrtf(fmaxf(logit, 0.0F) + log1pf(expf(-fabsf(logit))));
    case Score::none: return logit;
  }
  __builtin_unreachable();
}

/// The rank of what may not be chosen: an expert that is taken, or in a dropped group.
inline constexpr std::uint32_t kExcluded = 0;

/// An integer that orders as `key` does. NaN ranks below every number but above kExcluded, so a
/// row of NaN still gets distinct ids.
OCTOMOE_INLINE std::uint32_t rank_of(float key) {
  if (std::isnan(key)) return kExcluded + 1;
  const auto bits = bit_cast<std::uint32_t>(key + 0.0F);  // The sum turns -0 into +0.
  return (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
}

/// Collects a group's keys, in any order. NaN keys are ignored.
struct GroupKeys {
  float best = -INFINITY;
  float second = -INFINITY;

  OCTOMOE_INLINE void add(float key) {
    second = fmaxf(second, key > best ? best : key);
    best = fmaxf(best, key);
  }
  /// A group of one expert has no second key.
  [[nodiscard]] OCTOMOE_INLINE float score(GroupScore rule, int group_size) const {
    return rule == GroupScore::top2 && group_size > 1 ? best + second : best;
  }
};

}  // namespace octomoe::core
