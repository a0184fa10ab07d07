// The first decode kernel. A job is 8 features of one group, with gate and up as its two sets;
// ungated, it is 16 features. Jobs are dealt out to the blocks in turn, and then to their teams.
//
// Given logits, it first chooses the experts: see routing.cuh.
#pragma once

#include "cuda/ptx/pdl.cuh"
#include "cuda/stream/params.cuh"

namespace octomoe::cuda::stream {

class GateUpJobs {
 public:
  __device__ __forceinline__ GateUpJobs(const Params& params, int groups, Team team)
      : params_(&params),
        teams_(team.count),
        index_(team.index * params.blocks + blockIdx.x),
        end_(groups * params.tiles) {}

  __device__ bool done() const { return index_ >= end_; }
  __device__ int group() const { return params_->tiles.quotient(index_); }
  __device__ int first_row(int set) const {
    const int tile = params_->tiles.remainder(index_);
    return (params_->layer.activation.gated ? tile : 2 * tile + set) * kSetOutputs;
  }
  __device__ void next() { index_ += teams_ * params_->blocks; }

 private:
  const Params* params_;
  int teams_;
  int index_;
  int end_;
};

/// Activates one row of both sets for one slot. The lanes of a quad have consecutive features.
template <class F>
__device__ __forceinline__ void store_activations(const Params& params, int expert, int slot,
                                                  int feature, float2 sums) {
  const core::Layer& layer = params.layer;
  const core::Batch& batch = params.batch;
  core::SlotFactors factors = core::slot_factors(WeightOn::output, 1);
  if (batch.weight_on != WeightOn::output) {
    factors = batch.factors(batch.top_k.quotient(slot), batch.top_k.remainder(slot));
  }
  const core::ExpertActivation activation = layer.activation.of(expert);
#pragma unroll 1
  for (int set = activation.gated ? 1 : 0; set < 2;
       ++set, feature += kSetOutputs, sums.x = sums.y) {
    float value = 0;
    if (feature < layer.intermediate()) {
      // Rounded at each step, as in the wgmma pipeline.
      const auto weigh = [&](float sum, const core::Matrix& matrix) {
        return (__fmul_rn(sum, factors.input) + matrix.bias_at(expert, feature)) * factors.gate_up;
      };
      value = activation(weigh(sums.x, layer.gate), weigh(sums.y, layer.up));
    }
    std::uint16_t* target =
        params.h + slot * params.h_stride +
        (params.h_interleaved ? (feature & ~7) + feature % 4 * 2 + feature / 4 % 2 : feature);
    if (F::kFormat == Format::fp16 && params.h_type == RowType::quartets) {
      const auto of = [&](int lane) {
        return __shfl_sync(0xFU << 4 * quad_index(), value, lane, 4);
      };
      const uint2 quartet = pack_quartet(of(0), of(1), of(2), of(3));
      if (lane_in_quad() == 0) *reinterpret_cast<uint2*>(target) = quartet;
    } else {
      *target = core::float_to_bf16(value);
    }
  }
}

/// Brings into L2 what stands before the first product.
__device__ __forceinline__ void prefetch_inputs(const Params& params) {
  const Stream& stream = params.stream;
  if (threadIdx.x < params.batch.tokens) prefetch_line(params.batch.ids.address(threadIdx.x));
  const int token = blockIdx.x % params.batch.tokens;
  const int col = threadIdx.x * kLineBytes / sizeof(std::uint16_t);
  if (col < stream.cols) prefetch_line(stream.activations + token * stream.activation_stride + col);
}

/// The block that stores the ids and weights. It has the fewest jobs.
__device__ __forceinline__ bool stores_routing() { return blockIdx.x == gridDim.x - 1; }

/// The whole block calls this, before the rings are in use.
__device__ __forceinline__ void route_slots(const RoutingParams& params, const Groups& groups) {
  const RouteParams& routing = params.routing;
  auto* scratch =
      reinterpret_cast<float*>(groups.latest + core::round_up(params.layer.experts(), 8));
  const int live = params.batch.live();
  const bool own_is_padding = lane_index() < routing.tokens && routing.is_padding(lane_index());
#pragma unroll 1
  for (int first = 0; first < routing.tokens; first += routing.round) {
    const int count = min(routing.round, routing.tokens - first);
    if (first != 0) __syncthreads();  // The scratch is free again.
    score_tokens(routing, scratch, first, count);
    __syncthreads();
#pragma unroll 1
    for (int token = first + warp_index(); token < first + count; token += blockDim.x / kWarp) {
      const TokenRouter router(routing, scratch, token - first);
      router.choose();
      const bool is_padding = __shfl_sync(kAllLanes, own_is_padding, token) != 0;
      if (lane_index() < routing.top_k) {
        const int id = is_padding || token >= live ? -1 : router.chosen()[lane_index()];
        groups.assign(token * routing.top_k + lane_index(), params.layer.subset.local(id));
      }
      if (stores_routing()) router.store(token, is_padding);
    }
  }
}

/// What a math warp does.
template <class Weights, class Ring>
__device__ __forceinline__ void multiply_gate_up(const Params& params, const Shared& shared,
                                                 GateUpJobs jobs, Ring& ring) {
  const core::Layer& layer = params.layer;
  const Stream& stream = params.stream;
  const Groups& groups = shared.groups;
  Multiplier<Weights, false, Ring> warp(stream, ring, {layer.gate, params.runs[0]},
                                        {layer.up, params.runs[1]});

#pragma unroll 1
  for (int turn = 0; !jobs.done(); jobs.next(), ++turn) {
    if (layer.gate.bias) {
      prefetch_bias(layer.gate, groups.expert[jobs.group()], jobs.first_row(0));
      prefetch_bias(layer.up, groups.expert[jobs.group()], jobs.first_row(1));
    }
    const Sums sums =
        warp.multiply(groups.expert[jobs.group()], jobs.first_row(0), jobs.first_row(1));
    const int team = math_warp<Weights>() >> stream.team_shift;
    const int team_threads = kWarp << stream.team_shift;
    const int part = math_warp<Weights>() & (stream.team_warps() - 1);
    // A team has two sets of entries, so that one barrier for each job is enough.
    Entry* entries =
        shared.entries + (((2 * team + turn % 2) * stream.group_width) << stream.team_shift);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (Sums::column(i) >= stream.group_width) continue;
      sums.store(i, entries[(Sums::column(i) << stream.team_shift) + part]);
    }
    asm volatile("bar.sync %0, %1;" ::"r"(team), "r"(team_threads) : "memory");

    // The warps take turns at this, so that none falls behind.
#pragma unroll 1
    for (unsigned index = (threadIdx.x + turn * kWarp) & (team_threads - 1);
         index < stream.group_width * kSetOutputs; index += team_threads) {
      const int column = index / kSetOutputs;
      const int row = index % kSetOutputs;
      const int slot = groups.members[jobs.group()].slot[column];
      if (slot < 0) continue;
      float2 total = {};
#pragma unroll
      for (int from = 0; from < kMaxTeamWarps; ++from) {
        if (from >= stream.team_warps()) continue;
        const float2 pair = entries[(column << stream.team_shift) + from][row];
        total = make_float2(total.x + pair.x, total.y + pair.y);
      }
      store_activations<typename Weights::Codes>(params, groups.expert[jobs.group()], slot,
                                                 jobs.first_row(0) + row, total);
    }
  }
}

template <class Weights, class KernelParams>
__global__ void __maxnreg__(kGateUpRegisters<Weights>)
    gate_up_kernel(const __grid_constant__ KernelParams params) {
  const Shared shared(params.layout);
  const core::Layer& layer = params.layer;
  const Stream& stream = params.stream;
  const Groups& groups = shared.groups;
  warm_up<Weights>(params);
  const Source gate{layer.gate, params.runs[0]};
  const Source source{own_set() == 0 ? layer.gate : layer.up, params.runs[own_set()]};
  shared.rings.init<Weights>(stream);
  groups.reset(layer.experts());
  prefetch_inputs(params);
  constexpr bool kRoutes = std::is_same_v<KernelParams, RoutingParams>;
  if constexpr (kRoutes) {
    if (stores_routing()) prefetch_logits(params.routing);
  }
  pdl_wait();
  // Four-bit weights leave the memory time to spare for down's.
  const bool gives_cue = !kIsSm80<Weights> && threadIdx.x == block_threads<Weights>() / 2;
  if (gives_cue) params.cues[blockIdx.x] = Weights::kLoadsItself ? Cue::go : Cue::wait;
  if constexpr (kRoutes) {
    route_slots(params, groups);
  } else {
    groups.read_ids(layer.subset, params.batch);
  }
  groups.find(params.batch.slots(), stream.group_width);
  // Down reads the routing as soon as it starts, which is once a thread of every block has said so.
  const auto let_down_start = [&] {
    const bool stored = kRoutes && stores_routing();
    if (stored && warp_index() != 0) return;
    if (stored) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    pdl_trigger();
  };
  const GateUpJobs jobs(params, *groups.count, Team::of<Weights>(stream));
  if constexpr (Weights::kLoadsItself) {
    let_down_start();
    OwnRing<Weights, GateUpJobs> ring(stream, shared.rings, {stream, groups, source, gate, jobs},
                                      false);
    multiply_gate_up<Weights>(params, shared, jobs, ring);
  } else if (split_roles<Weights, kGateUpRegisters<Weights>>()) {
    let_down_start();
    LoaderWarp<Weights, GateUpJobs>(stream, shared.rings, groups, source, gate, layer.experts())
        .run(jobs, 0);
    if (gives_cue) params.cues[blockIdx.x] = Cue::go;
  } else {
    let_down_start();
    Cursor<Weights> ring(stream, shared.rings);
    multiply_gate_up<Weights>(params, shared, jobs, ring);
  }
}

}  // namespace octomoe::cuda::stream
