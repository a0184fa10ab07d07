// The second decode kernel. A block owns tiles of 16 outputs, and a job is one tile of one group.
// So all of a token's terms meet in shared memory, where they are added in the order of its ids.
// On Hopper it fetches its first weights while gate_up still runs.
#pragma once

#include "cuda/ptx/pdl.cuh"
#include "cuda/stream/params.cuh"
#include "cuda/stream/shared_expert.cuh"

namespace octomoe::cuda::stream {

class DownJobs {
 public:
  __device__ __forceinline__ DownJobs(const Params& params, int groups, Team team)
      : params_(&params),
        groups_(groups),
        tiles_(groups == 0 ? 0 : params.own_share(params.tiles)),
        tile_step_(team.count / max(groups, 1)),
        group_step_(team.count - tile_step_ * groups) {
    tile_ = team.index / max(groups, 1);
    group_ = team.index - tile_ * groups;
  }

  __device__ bool done() const { return tile_ >= tiles_; }
  __device__ int group() const { return group_; }
  __device__ int tile() const { return tile_; }
  __device__ int first_row(int set) const {
    return params_->first_output(tile_) + set * kSetOutputs;
  }
  __device__ void next() {
    group_ += group_step_;
    const bool carry = group_ >= groups_;
    group_ -= carry ? groups_ : 0;
    tile_ += tile_step_ + (carry ? 1 : 0);
  }

 private:
  const Params* params_;
  int groups_;
  int tiles_;
  int tile_step_;
  int group_step_;
  int tile_;
  int group_;
};

template <class Weights>
__device__ __forceinline__ bool is_ordered(const Stream& stream) {
  return !kIsSm80<Weights> && !Weights::kScalesSteps && stream.ordered;
}

/// For Stream::ordered: makes a job's sums what the wgmma pipeline stores, with their biases.
__device__ __forceinline__ void round_as_partials(const core::Matrix& down, int expert,
                                                  int first_row, Sums& sums) {
#pragma unroll
  for (int set = 0; set < 2; ++set) {
    const int row = min(first_row + set * kSetOutputs + quad_index(), down.rows - 1);
    const float bias = down.bias_at(expert, row);
#pragma unroll
    for (int i = 2 * set; i < 2 * set + 2; ++i)
      sums.values[i] = core::bf16_to_float(core::float_to_bf16(__fadd_rn(sums.values[i], bias)));
  }
}

/// Writes the outputs of `tiles` tiles, whose entries are [tile][slot][warp of the team].
template <class Weights>
__device__ __forceinline__ void combine_tiles(const Params& params, const Shared& shared,
                                              int first_tile, int tiles, int live_tokens) {
  const core::Batch& batch = params.batch;
  const core::Matrix& down = params.layer.down;
  const int team_shift = params.stream.team_shift;
  const int terms = batch.combine ? int{batch.top_k} : 1;
  // The threads are dealt out to a power of two of tiles, so that no index needs a division.
  const int tile_shift = 32 - __clz(tiles - 1);
  const unsigned count = (batch.combine ? batch.tokens : batch.slots()) * kTileOutputs
                         << tile_shift;
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < count; index += math_threads<Weights>()) {
    const int tile = index / kTileOutputs & ((1 << tile_shift) - 1);
    const int out_row = index / kTileOutputs >> tile_shift;
    const int output = params.first_output(first_tile + tile) + index % kTileOutputs;
    if (tile >= tiles || output >= down.rows) continue;
    const float base = batch.add && out_row < live_tokens ? batch.add.at(out_row, output) : 0.0F;
    const int first_slot = out_row * terms;
    if (batch.leaves_skipped && shared.groups.slot_expert[first_slot] < 0) continue;
    const float* values =
        &shared.entries[(tile * batch.slots() + first_slot) << team_shift][index % kSetOutputs].x +
        index / kSetOutputs % 2;
    float sum = 0;
#pragma unroll 4
    for (int entry = 0; entry < terms << team_shift; ++entry) {
      const int slot = first_slot + (entry >> team_shift);
      const float more = fmaf(shared.weights[slot], values[entry * kTileOutputs], sum);
      sum = shared.groups.slot_expert[slot] >= 0 ? more : sum;
    }
    const bool lacks_bias = down.bias && !is_ordered<Weights>(params.stream);
#pragma unroll 1
    for (int slot = first_slot; lacks_bias && slot < first_slot + terms; ++slot) {
      const int expert = shared.groups.slot_expert[slot];
      if (expert >= 0) sum += shared.weights[slot] * down.bias.at(expert, output);
    }
    batch.out.set(out_row, output, fmaf(sum, batch.scale, base));
  }
}

/// Every block of gate_up has started, or this one could not have, so the cue will come.
/// The wait is bounded all the same, in case the caller lets something else write the workspace.
template <class Weights>
__device__ __forceinline__ void await_cue(const Params& params) {
  if (threadIdx.x == math_threads<Weights>()) {
#pragma unroll 1
    for (int polls = 1 << 14; polls > 0 && params.cues[blockIdx.x] != Cue::go; --polls) {
      __nanosleep(100);
    }
  }
  asm volatile("bar.sync 2, %0;" ::"r"(math_threads<Weights>()) : "memory");
}

__device__ __forceinline__ void prefetch_biases(const Params& params, const Shared& shared) {
  const core::Layer& layer = params.layer;
  const Groups& groups = shared.groups;
  const int own_tiles = params.own_share(params.tiles);
#pragma unroll 1
  for (int tile = 0; layer.down.bias && threadIdx.x < *groups.count && tile < own_tiles; ++tile) {
    prefetch_bias(layer.down, groups.expert[threadIdx.x], params.first_output(tile));
  }
}

/// What a math warp does once h exists.
template <class Weights, class Ring>
__device__ __forceinline__ void multiply_down(const Params& params, const Shared& shared,
                                              DownJobs jobs, int live_tokens, Ring& ring) {
  const core::Batch& batch = params.batch;
  const Stream& stream = params.stream;
  const Groups& groups = shared.groups;
  const Source down{params.layer.down, params.runs[0]};
  const int own_tiles = params.own_share(params.tiles);
  Multiplier<Weights, true, Ring> warp(stream, ring, down, down);
  const int part = math_warp<Weights>() & (stream.team_warps() - 1);
#pragma unroll 1
  for (int first = 0; first < own_tiles; first += params.round) {
    if (first != 0) sync_math_warps<Weights>();  // The entries are free again.
#pragma unroll 1
    for (; !jobs.done() && jobs.tile() < first + params.round; jobs.next()) {
      Sums sums = warp.multiply(groups.expert[jobs.group()], jobs.first_row(0), jobs.first_row(1));
      if (is_ordered<Weights>(stream)) [[unlikely]]
        round_as_partials(down.matrix, groups.expert[jobs.group()], jobs.first_row(0), sums);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int slot = groups.members[jobs.group()].slot[Sums::column(i)];
        const int entry =
            (((jobs.tile() - first) * batch.slots() + slot) << stream.team_shift) + part;
        if (slot >= 0) sums.store(i, shared.entries[entry]);
      }
    }
    sync_math_warps<Weights>();  // The entries are complete.
    combine_tiles<Weights>(params, shared, first, min(params.round, own_tiles - first),
                           live_tokens);
  }
}

template <class Weights, class KernelParams>
__global__ void __maxnreg__(kDownRegisters<Weights>)
    down_kernel(const __grid_constant__ KernelParams params) {
  const Shared shared(params.layout);
  const core::Layer& layer = params.layer;
  const core::Batch& batch = params.batch;
  const Stream& stream = params.stream;
  const Groups& groups = shared.groups;
  const Source down{layer.down, params.runs[0]};
  warm_up<Weights>(params);
  shared.rings.init<Weights>(stream);
  groups.reset(layer.experts());
  // The last warps fetch these, while the first fetch the ids.
#pragma unroll 1
  for (int slot = blockDim.x - 1 - threadIdx.x; slot < batch.slots(); slot += blockDim.x) {
    shared.weights[slot] =
        batch.factors(batch.top_k.quotient(slot), batch.top_k.remainder(slot)).output;
  }
  groups.read_ids(layer.subset, batch);
  groups.find(batch.slots(), stream.group_width);
  const int live_tokens = batch.live();
  const DownJobs jobs(params, *groups.count, Team::of<Weights>(stream));
  constexpr bool kEarly = !kIsSm80<Weights>;
  const auto add_shared_expert = [&] {
    if constexpr (std::is_same_v<KernelParams, SharingParams>)
      run_shared_expert<Weights>(params, shared.entries);
  };

  if constexpr (Weights::kLoadsItself) {
    add_shared_expert();
    const Fetcher<Weights, DownJobs> fetcher(stream, groups, down, down, jobs);
    if (kEarly) OwnRing<Weights, DownJobs>::fetch_early(stream, shared.rings, fetcher);
    prefetch_biases(params, shared);
    pdl_wait_and_trigger();
    OwnRing<Weights, DownJobs> ring(stream, shared.rings, fetcher, kEarly);
    multiply_down<Weights>(params, shared, jobs, live_tokens, ring);
  } else if (split_roles<Weights, kDownRegisters<Weights>>()) {
    LoaderWarp<Weights, DownJobs> loader(stream, shared.rings, groups, down, down, layer.experts());
    if (kEarly) {
      await_cue<Weights>(params);
      loader.fetch_early(jobs);
    }
    pdl_wait_and_trigger();
    loader.run(jobs, kEarly ? stream.depth : 0);
  } else {
    add_shared_expert();
    prefetch_biases(params, shared);
    pdl_wait_and_trigger();
    Cursor<Weights> ring(stream, shared.rings);
    multiply_down<Weights>(params, shared, jobs, live_tokens, ring);
  }
}

}  // namespace octomoe::cuda::stream
