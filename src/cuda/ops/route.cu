// Routing, by the rules of core/routing.h. One warp takes one token.
//
// Each lane owns a run of consecutive experts, in registers if there are few enough. Each of the
// top_k rounds is one warp reduction and a vote, in which the lowest lane with the best rank wins.
// Latency is the limit: at small batches this kernel stands between the logits and the weights.
#include <bit>

#include "core/divisor.h"
#include "cuda/ops/ops.h"
#include "cuda/ops/route.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {
namespace {

constexpr int kMaxWarps = 4;

struct Params : core::Routing {
  int lane_experts;
  core::Divisor group_size;
  int group_shift;  ///< 2^group_shift lanes share the scoring of a group.

  __host__ __device__ int padded_experts() const { return lane_experts * kWarp; }
  __host__ __device__ int shared_words() const { return 2 * padded_experts() + 2 * groups + top_k; }
};

/// A value for each of a lane's experts: `kCount` registers or, with none, its part of `shared`.
template <int kCount>
struct Own {
  float* shared;
  float registers[kCount == 0 ? 1 : kCount];

  __device__ __forceinline__ float& operator[](int i) {
    return kCount == 0 ? shared[i] : registers[i];
  }
};

template <int kCount>
class TokenRouter {
 public:
  __device__ __forceinline__ TokenRouter(const Params& params, float* shared)
      : params_(params),
        first_(lane_index() * count()),
        all_scores_(shared),
        all_keys_(all_scores_ + params.padded_experts()),
        group_ranks_(reinterpret_cast<std::uint32_t*>(all_keys_ + params.padded_experts())),
        group_stays_(group_ranks_ + params.groups),
        chosen_(reinterpret_cast<int*>(group_stays_ + params.groups)),
        scores_{all_scores_ + first_},
        keys_{all_keys_ + first_} {}

  __device__ __forceinline__ void prefetch(int token) const {
    if (first_ >= params_.experts || token >= params_.tokens) return;
    prefetch_line(params_.logits.address(token, first_));
    if (params_.bias) prefetch_line(params_.bias.address(first_));
    if (params_.padding) prefetch_line(params_.padding.address(token));
  }

  __device__ __forceinline__ void route(int token) {
    const bool is_padding = params_.is_padding(token);
    const core::Array& bias = params_.bias;
    load({bias.data, 0, bias.row_stride, bias.dtype}, 0, 0, keys_);
    load(params_.logits, token, -INFINITY, scores_);
    score();
    const bool grouped = params_.top_groups < params_.groups;
    if (grouped) choose_groups();
    for_own([&](int i) {
      bool excluded = first_ + i >= params_.experts;
      if (grouped && !excluded)
        excluded = group_stays_[params_.group_size.quotient(first_ + i)] == 0;
      keys_[i] = __uint_as_float(excluded ? core::kExcluded : core::rank_of(keys_[i]));
    });
#pragma unroll 1
    for (int k = 0; k < params_.top_k; ++k) take_best(chosen_[k]);
    __syncwarp();  // The choices and the scores come from all the lanes.
    store_choice(params_, token, is_padding, all_scores_, chosen_);
    __syncwarp();  // The next token overwrites them.
  }

 private:
  __device__ __forceinline__ int count() const {
    return kCount == 0 ? params_.lane_experts : kCount;
  }

  template <class Visit>
  __device__ __forceinline__ void for_own(Visit visit) const {
#pragma unroll(kCount == 0 ? 1 : kCount)
    for (int i = 0; i < count(); ++i) visit(i);
  }

  /// Loads of one known type are all in flight together.
  __device__ __forceinline__ void load(const core::Array& array, int row, float otherwise,
                                       Own<kCount>& values) const {
    int count = array ? params_.experts - first_ : 0;
    std::int64_t index = array.index(row, first_);
    asm volatile(""
                 : "+r"(count),
                   "+l"(index));  // Hoisted out of the token loop, addresses would spill.
    const auto load_as = [&](DType dtype) {
      for_own([&](int i) {
        values[i] = i < count ? core::load_float(array.data, dtype, index) : otherwise;
        index += array.col_stride;
      });
    };
    switch (array.dtype) {
      case DType::fp32: return load_as(DType::fp32);
      case DType::bf16: return load_as(DType::bf16);
      case DType::fp16: return load_as(DType::fp16);
      case DType::fp64:
      // The checks refuse the rest, so this is no array at all.
      case DType::fp8:
      case DType::e8m0:
      case DType::uint8:
      case DType::int8:
      case DType::int32:
      case DType::int64: break;
    }
    load_as(DType::fp64);
  }

  /// Turns the logits into scores, and the biases into keys.
  __device__ __forceinline__ void score() {
    const auto apply = [&](Score rule, float largest) {
      for_own([&](int i) { scores_[i] = core::raw_score(rule, scores_[i], largest); });
    };
    float factor = 1;
    if (ranks_logits(params_)) {
      for_own([&](int i) { scores_[i] = ranked_logit(scores_[i]); });
    } else if (params_.score == Score::softmax) {
      float largest = -INFINITY;
      for_own([&](int i) { largest = fmaxf(largest, scores_[i]); });
      apply(Score::softmax, max_over_lanes<kWarp>(largest));
      float sum = 0;
      for_own([&](int i) { sum += scores_[i]; });
      factor = 1.0F / sum_over_warp(sum);
    } else if (params_.score == Score::sigmoid) {
      apply(Score::sigmoid, 0);
    } else if (params_.score == Score::sqrt_softplus) {
      apply(Score::sqrt_softplus, 0);
    }
    for_own([&](int i) {
      const float score = __fmul_rn(scores_[i], factor);  // Not fused into the sum below.
      all_scores_[first_ + i] = score;
      keys_[i] += score;
    });
  }

  __device__ __forceinline__ void choose_groups() {
    const int size = params_.group_size;
    const int lanes = 1 << params_.group_shift;
    for_own([&](int i) { all_keys_[first_ + i] = keys_[i]; });
    __syncwarp();  // The keys of a group come from several lanes.
#pragma unroll 1
    for (int first = 0; first < params_.groups; first += kWarp) {
      const int group = min(first + (lane_index() >> params_.group_shift), params_.groups - 1);
      core::GroupKeys best;
#pragma unroll 4
      for (int i = lane_index() & (lanes - 1); i < size; i += lanes)
        best.add(all_keys_[group * size + i]);
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
        const float other_best = __shfl_xor_sync(kAllLanes, best.best, distance);
        const float other_second = __shfl_xor_sync(kAllLanes, best.second, distance);
        best.add(other_best);
        best.add(other_second);
      }
      group_ranks_[group] = core::rank_of(best.score(params_.group_score, size));
    }
    __syncwarp();
#pragma unroll 1
    for (int group = lane_index(); group < params_.groups; group += kWarp) {
      const std::uint32_t rank = group_ranks_[group];
      int better = 0;
#pragma unroll 8
      for (int other = 0; other < params_.groups; ++other) {
        better +=
            group_ranks_[other] > rank || (group_ranks_[other] == rank && other < group) ? 1 : 0;
      }
      group_stays_[group] = better < params_.top_groups ? 1 : 0;
    }
    __syncwarp();
  }

  /// Excludes the first of the highest ranks, which the keys now hold, and names it in `expert`.
  __device__ __forceinline__ void take_best(int& expert) {
    std::uint32_t best = core::kExcluded;
    for_own([&](int i) { best = max(best, __float_as_uint(keys_[i])); });
    const std::uint32_t top = __reduce_max_sync(kAllLanes, best);
    int index = 0;
    for_own([&](int i) {
      const int from_last = count() - 1 - i;
      if (__float_as_uint(keys_[from_last]) == best) index = from_last;
    });
    const bool wins =
        (__ballot_sync(kAllLanes, best == top) & (2 * lanes_below() + 1)) == 1U << lane_index();
    if (wins) expert = first_ + index;
    for_own([&](int i) {
      keys_[i] = wins && i == index ? __uint_as_float(core::kExcluded) : keys_[i];
    });
  }

  const Params& params_;
  int first_;  ///< The lane's first expert.
  float* all_scores_;
  float* all_keys_;
  std::uint32_t* group_ranks_;
  std::uint32_t* group_stays_;
  int* chosen_;
  Own<kCount> scores_;
  Own<kCount> keys_;
};

template <int kCount>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 4)
    route_kernel(const __grid_constant__ Params params) {
  extern __shared__ float shared[];
  TokenRouter<kCount> router(params, shared + warp_index() * params.shared_words());
  router.prefetch(blockIdx.x * (blockDim.x / kWarp) + warp_index());
  // What follows is the first kernel of an `experts` call too, and so waits before it reads.
  if (params.precedes_experts) pdl_trigger();
  pdl_wait_and_trigger();
  for_each_by_warp(params.tokens, [&](int token) { router.route(token); });
}

}  // namespace

void route(const Queue& queue, const core::Routing& routing) {
  const int needed = core::ceil_div(routing.experts, kWarp);
  const int lane_experts = needed > 16 ? needed : core::round_up(needed, 4);
  const auto kernel = lane_experts == 4    ? route_kernel<4>
                      : lane_experts == 8  ? route_kernel<8>
                      : lane_experts == 12 ? route_kernel<12>
                      : lane_experts == 16 ? route_kernel<16>
                                           : route_kernel<0>;
  const Params params{
      routing, lane_experts, routing.experts / routing.groups,
      std::countr_zero(std::bit_floor<unsigned>(std::max(kWarp / routing.groups, 1)))};
  const std::size_t warp_bytes = params.shared_words() * sizeof(float);
  const int warps = warp_bytes * kMaxWarps <= 48 << 10 ? kMaxWarps : 1;
  queue.launch_with_pdl(
      kernel,
      {core::ceil_div<std::int64_t>(routing.tokens, warps), warps * kWarp, warps * warp_bytes},
      params);
}

}  // namespace octomoe::cuda
