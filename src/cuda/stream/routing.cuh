// Choosing a few tokens' experts inside gate_up, by the rules of core/routing.h. Every block does
// it for itself, which saves a kernel. All its threads score, and then a warp takes each token.
//
// No weight can be fetched before this ends, and a lone warp issues an instruction only every few
// cycles. So there is no round for each of the top_k. Of the lanes' best keys, the top_k-th is a
// bar that few experts pass. Those are listed, and each counts how many of the others beat it. Any
// places that are left go to the first that are level with the bar.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/formats/codec.cuh"
#include "cuda/ops/route.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/stream/plan.h"

namespace octomoe::cuda::stream {

/// A lane takes four neighbouring experts of each turn.
inline constexpr int kTurnExperts = 4 * kWarp;
static_assert(kMaxRoutedExperts / kWarp <= 32, "a lane has a bit for each of its experts");

struct RouteParams : core::Routing {
  core::Divisor padded;      ///< The experts, up to whole turns.
  core::Divisor group_size;  ///< `padded`, if no group is dropped.
  int group_shift = 0;       ///< 2^group_shift lanes share the scoring of a group.
  int parts = 0;             ///< So many threads share the scoring of an expert's tokens.
  int token_words = 0;       ///< Of shared memory.
  int round = 0;             ///< The tokens that there is room for at a time.

  RouteParams(const core::Routing& routing, int threads, int shared_bytes)
      : core::Routing(routing),
        padded(core::round_up(experts, kTurnExperts)),
        group_size(top_groups < groups ? experts / groups : int{padded}),
        group_shift(std::countr_zero(std::bit_floor<unsigned>(std::max(kWarp / groups, 1)))),
        parts(std::max(threads / padded, 1)),
        // Fewer than top_k lanes have any experts that pass the bar.
        token_words(2 * padded + 2 * kWarp + 2 * (padded / kWarp) * top_k),
        round(shared_bytes / 4 / token_words) {}
};

/// One token's arrays in shared memory, and what a warp does with them.
class TokenRouter {
 public:
  __device__ __forceinline__ TokenRouter(const RouteParams& params, float* shared, int index)
      : params_(params), scores_(shared + index * params.token_words) {}

  __device__ __forceinline__ void score(int expert, float logit, float bias) const {
    const float own = params_.score == Score::softmax ? ranked_logit(logit)
                                                      : core::raw_score(params_.score, logit, 0);
    scores_[expert] = own;
    ranks()[expert] =
        expert < params_.experts ? core::rank_of(__fadd_rn(own, bias)) : core::kExcluded;
  }

  __device__ __forceinline__ void choose() const {
    const unsigned groups = params_.top_groups < params_.groups ? choose_groups() : 1;
    std::uint32_t best = core::kExcluded;
    unsigned eligible = 0;
#pragma unroll 1
    for (int bit = 0; bit < params_.padded / kWarp; bit += 4) {
      const uint4 own = four_ranks(expert_of(bit));
      if ((groups >> params_.group_size.quotient(expert_of(bit)) % 32 & 1) == 0) continue;
      best = max(max(best, max(own.x, own.y)), max(own.z, own.w));
      eligible |= 15U << bit;
    }
    const std::uint32_t bar = find_bar(best);
    unsigned above = 0;
    unsigned level = 0;
#pragma unroll 1
    for (int bit = 0; bit < params_.padded / kWarp; bit += 4) {
      const uint4 own = four_ranks(expert_of(bit));
      above |= ((own.x > bar) | (own.y > bar) << 1 | (own.z > bar) << 2 | (own.w > bar) << 3)
               << bit;
      level |= ((own.x == bar) | (own.y == bar) << 1 | (own.z == bar) << 2 | (own.w == bar) << 3)
               << bit;
    }
    level &= eligible;
#pragma unroll 1
    for (int k = order(above & eligible); k < params_.top_k; ++k) {
      const unsigned own = level == 0 ? ~0U : expert_of(__ffs(level) - 1);
      if (own == __reduce_min_sync(kAllLanes, own)) chosen()[k] = own, level &= level - 1;
    }
    __syncwarp();
  }

  __device__ __forceinline__ int* chosen() const { return reinterpret_cast<int*>(bests() + kWarp); }

  __device__ __forceinline__ void store(int token, bool is_padding) const {
    store_choice(params_, token, is_padding, scores_, chosen());
  }

 private:
  __device__ __forceinline__ std::uint32_t* ranks() const {
    return reinterpret_cast<std::uint32_t*>(scores_ + params_.padded);
  }
  __device__ __forceinline__ std::uint32_t* bests() const { return ranks() + params_.padded; }
  __device__ __forceinline__ std::uint64_t* listed() const {
    return reinterpret_cast<std::uint64_t*>(chosen() + kWarp);
  }
  __device__ __forceinline__ uint4 four_ranks(int expert) const {
    return *reinterpret_cast<const uint4*>(ranks() + expert);
  }
  __device__ __forceinline__ static unsigned expert_of(unsigned bit) {
    return bit / 4 * kTurnExperts + 4 * lane_index() + bit % 4;
  }

  /// A bit for each group that stays.
  __device__ __forceinline__ unsigned choose_groups() const {
    const int lanes = 1 << params_.group_shift;
    const int group = min(lane_index() >> params_.group_shift, params_.groups - 1);
    std::uint32_t best = core::rank_of(-INFINITY);  // Which ignores NaN.
    std::uint32_t second = best;
    const auto add = [&](std::uint32_t rank) {
      second = max(second, min(best, rank));
      best = max(best, rank);
    };
#pragma unroll 1
    for (int i = 4 * (lane_index() & (lanes - 1)); i < params_.group_size; i += 4 * lanes) {
      const uint4 own = four_ranks(group * params_.group_size + i);
      add(own.x), add(own.y), add(own.z), add(own.w);
    }
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const std::uint32_t other_best = __shfl_xor_sync(kAllLanes, best, distance);
      const std::uint32_t other_second = __shfl_xor_sync(kAllLanes, second, distance);
      add(other_best), add(other_second);
    }
    const auto key = [](std::uint32_t rank) {
      return __uint_as_float(rank >> 31 != 0 ? rank & 0x7FFFFFFFU : ~rank);
    };
    const std::uint32_t score = core::rank_of(
        core::GroupKeys{key(best), key(second)}.score(params_.group_score, params_.group_size));
    // From here on, lane g stands for group g.
    const std::uint32_t own = __shfl_sync(kAllLanes, score, lane_index() << params_.group_shift);
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < params_.groups; ++other) {
      const std::uint32_t theirs = __shfl_sync(kAllLanes, score, other << params_.group_shift);
      better += theirs > own - (other < lane_index() ? 1 : 0);
    }
    return __ballot_sync(kAllLanes, lane_index() < params_.groups && better < params_.top_groups);
  }

  /// A rank that top_k lanes reach, and fewer pass.
  __device__ __forceinline__ std::uint32_t find_bar(std::uint32_t best) const {
    bests()[lane_index()] = best;
    __syncwarp();
    int better[4] = {};
#pragma unroll
    for (int i = 0; i < kWarp / 4; ++i) {
      const uint4 others = reinterpret_cast<const uint4*>(bests())[i];
      better[0] += others.x > best, better[1] += others.y > best;
      better[2] += others.z > best, better[3] += others.w > best;
    }
    const bool is_high = better[0] + better[1] + better[2] + better[3] < params_.top_k;
    return __reduce_min_sync(kAllLanes, is_high ? best : ~0U);
  }

  /// Gives the experts whose bits the lanes pass their places, and returns how many they are.
  __device__ __forceinline__ int order(unsigned bits) const {
    int count = 0;
#pragma unroll 1
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, bits != 0)) != 0; bits &= bits - 1) {
      if (bits != 0) {
        const unsigned expert = expert_of(__ffs(bits) - 1);
        listed()[count + __popc(lanes & lanes_below())] =
            std::uint64_t{ranks()[expert]} << 32 | ~expert;
      }
      count += __popc(lanes);
    }
    __syncwarp();
#pragma unroll 1
    for (int index = lane_index(); index < count; index += kWarp) {
      const std::uint64_t own = listed()[index];
      int place = 0;
#pragma unroll 4
      for (int other = 0; other < count; ++other) place += listed()[other] > own;
      if (place < params_.top_k) chosen()[place] = ~static_cast<unsigned>(own);
    }
    return count;
  }

  const RouteParams& params_;
  float* scores_;
};

/// One block calls this, before the logits are final.
__device__ __forceinline__ void prefetch_logits(const RouteParams& params) {
  const int token = params.padded.quotient(threadIdx.x * kWarp);
  const int expert = min(params.padded.remainder(threadIdx.x * kWarp), params.experts - 1);
  if (token < params.tokens) prefetch_line(params.logits.address(token, expert));
  if (token == 0 && params.bias) prefetch_line(params.bias.address(expert));
  if (threadIdx.x == 0 && params.padding) prefetch_line(params.padding.data);
}

/// The whole block scores `count` tokens from `first` on.
__device__ __forceinline__ void score_tokens(const RouteParams& params, float* shared, int first,
                                             int count) {
  constexpr int kInFlight = 4;
  const auto load = [](const core::Array& array, int row, int col) {
    return core::load_scale_bits(array.data, array.dtype, array.index(row, col));
  };
#pragma unroll 1
  for (int index = threadIdx.x; index < params.parts * params.padded; index += blockDim.x) {
    const int expert = params.padded.remainder(index);
    const int col = min(expert, params.experts - 1);
    const std::uint32_t bias = params.bias ? load(params.bias, col, 0) : 0;
#pragma unroll 1
    for (int token = params.padded.quotient(index); token < count;) {
      std::uint32_t logits[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i > 0 && token + i * params.parts >= count) break;
        logits[i] = load(params.logits, first + token + i * params.parts, col);
      }
#pragma unroll 1
      for (int i = 0; i < kInFlight && token < count; ++i, token += params.parts) {
        TokenRouter(params, shared, token)
            .score(expert, scale_from_word(logits[0], params.logits.dtype),
                   scale_from_word(bias, params.bias.dtype));
        logits[0] = logits[1], logits[1] = logits[2], logits[2] = logits[3];
      }
    }
  }
}

}  // namespace octomoe::cuda::stream
