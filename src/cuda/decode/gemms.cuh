// The layer for small batches, in two kernels and with no sort.
//
//   gate_up:  h[slot, :] = act(x[token] * gate[e]^T, x[token] * up[e]^T)     h is BF16
//   down:     y[token, :] = sum over the token's slots of w * h[slot] * down[e]^T
//
// Nothing is quantised, so no maximum spans features and tiles can be narrow: a gate_up job is 8
// features of one group, and a down tile is 16 outputs of all the groups, which keeps the ordered
// combine on chip. A block works in rounds: it lists some jobs, its warps run them and leave their
// sums in shared memory, and it adds those in order. down fetches its first weights while gate_up
// still runs.
#pragma once

#include "cuda/decode/groups.cuh"
#include "cuda/decode/stream.cuh"
#include "cuda/dependency.cuh"

namespace octomoe::cuda::decode {

inline constexpr int kMaxThreads = 512;
inline constexpr int kTileRows = 2 * kSetRows;

/// One warp's sums for one slot: for each row of a set, those of the two sets.
using Entry = float2[kSetRows];

/// Where a block's arrays start in its shared memory, whose size depends on the batch.
struct SharedLayout {
  int members;
  int expert;
  int slot_expert;
  int count;
  int jobs;
  int weights;
  int entries;
  int rings;
};

struct Shared {
  Groups groups;
  Job* jobs;
  float* weights;  ///< Each slot's routing weight, for down.
  Entry* entries;
  std::uint8_t* rings;

  __device__ __forceinline__ explicit Shared(const SharedLayout& layout) {
    extern __shared__ __align__(128) std::uint8_t memory[];
    const auto place = [&]<class T>(T*& array, int offset) {
      array = reinterpret_cast<T*>(memory + offset);
    };
    place(groups.members, layout.members);
    place(groups.expert, layout.expert);
    place(groups.slot_expert, layout.slot_expert);
    place(groups.latest, layout.rings);  // The rings are not yet in use.
    place(groups.count, layout.count);
    place(jobs, layout.jobs);
    place(weights, layout.weights);
    place(entries, layout.entries);
    place(rings, layout.rings);
  }
};

template <class Decoder>
struct Params {
  Stream<Decoder> stream;
  SharedLayout layout;
  core::Batch batch;
  core::Layer layer;
  std::uint16_t* h;  ///< [slots, h_stride], padded with zeros to whole steps.
  int h_stride;
  core::Divisor tiles;  ///< Of one matrix.
  core::Divisor blocks;
  int round;  ///< The jobs of gate_up, or the tiles of down, in one round.

  /// How many of `total` things fall to this block when they are dealt out in turn.
  __device__ int own_share(int total) const { return blocks.quotient(total + blocks - 1 - blockIdx.x); }
  /// The number of this block's `nth`.
  __device__ int own(int nth) const { return nth * blocks + blockIdx.x; }
};

/// The sum over a team, whose entries for `column` are adjacent.
__device__ __forceinline__ float2 sum_team(const Entry* entries, int column, int team_shift, int row) {
  entries += column << team_shift;
  float2 sum = {};
#pragma unroll
  for (int part = 0; part < kMaxThreads / kWarp; ++part) {
    if (part >> team_shift != 0) continue;
    sum.x += entries[part][row].x;
    sum.y += entries[part][row].y;
  }
  return sum;
}

template <class Decoder>
__global__ void __launch_bounds__(kMaxThreads, 1)
    gate_up_kernel(const __grid_constant__ Params<Decoder> params) {
  const Shared shared(params.layout);
  const core::Layer& layer = params.layer;
  const core::Batch& batch = params.batch;
  const Stream<Decoder>& stream = params.stream;
  const Groups& groups = shared.groups;
  WarpStream<Decoder> warp(stream, shared.rings);
  groups.reset(layer.experts());
  take_turn();
  groups.find(layer.subset, batch, stream.group_width);

  // Ungated, a job's second set is the next 8 features rather than up's.
  const bool gated = layer.activation.gated;
  const int own_jobs = params.own_share(*groups.count * params.tiles);
#pragma unroll 1
  for (int done = 0; done < own_jobs; done += params.round) {
    const int count = min(params.round, own_jobs - done);
    if (threadIdx.x < count) {
      const int index = params.own(done + threadIdx.x);
      const int group = params.tiles.quotient(index);
      const int tile = params.tiles.remainder(index);
      const int feature = tile * (gated ? kSetRows : kTileRows);
      const int expert = groups.expert[group];
      shared.jobs[threadIdx.x] = {{stream.decoder.locate(0, expert, feature),
                      stream.decoder.locate(1, expert, gated ? feature : feature + kSetRows)}, group, feature};
    }
    __syncthreads();  // The jobs are listed.
    warp.template run<false>(groups, shared.jobs, count, [&](int job, int part, int col, float2 sums) {
      if (col >= stream.group_width) return;
      shared.entries[((job * stream.group_width + col) << stream.team_shift) + part][quad_index()] = sums;
    });
    __syncthreads();  // The entries are complete.

#pragma unroll 1
    for (unsigned index = threadIdx.x; index < count * stream.group_width * kSetRows; index += blockDim.x) {
      const unsigned column = index / kSetRows;
      const Job& job = shared.jobs[column >> (__ffs(stream.group_width) - 1)];
      const int slot = groups.members[job.group].slot[column & (stream.group_width - 1)];
      if (slot < 0) continue;
      const int expert = groups.expert[job.group];
      float2 sums = sum_team(shared.entries, column, stream.team_shift, index % kSetRows);
      core::SlotFactors factors = core::slot_factors(WeightOn::output, 1);
      if (batch.weight_on != WeightOn::output) {
        factors = batch.factors(batch.top_k.quotient(slot), batch.top_k.remainder(slot));
      }
      const core::ExpertActivation activation = layer.activation.of(expert);
      int feature = job.label + index % kSetRows;
#pragma unroll 1
      for (int set = gated ? 1 : 0; set < 2; ++set, feature += kSetRows, sums.x = sums.y) {
        float value = 0;
        if (feature < layer.intermediate()) {
          value = activation(factors.preactivation(sums.x, layer.gate.bias_at(expert, feature)),
                             factors.preactivation(sums.y, layer.up.bias_at(expert, feature)));
        }
        params.h[slot * params.h_stride + feature] = core::float_to_bf16(value);
      }
    }
    __syncthreads();  // The jobs and entries are free again.
  }
}

/// Weighs one slot's 16 outputs of a tile. They replace the first entry of the slot's team.
template <class Decoder>
__device__ __forceinline__ void finish_slot(const Params<Decoder>& params, const Shared& shared, int column,
                                            int slot, int first_row, int row) {
  const int expert = shared.groups.slot_expert[slot];
  float2 sums = {};
  if (expert >= 0) {
    sums = sum_team(shared.entries, column, params.stream.team_shift, row);
    const core::Matrix& down = params.layer.down;
    if (down.bias) {
      sums.x += down.bias.at(expert, min(first_row + row, down.rows - 1));
      sums.y += down.bias.at(expert, min(first_row + row + kSetRows, down.rows - 1));
    }
    sums.x *= shared.weights[slot];
    sums.y *= shared.weights[slot];
  }
  shared.entries[column << params.stream.team_shift][row] = sums;
}

template <class Decoder>
__global__ void __launch_bounds__(kMaxThreads, 1)
    down_kernel(const __grid_constant__ Params<Decoder> params) {
  const Shared shared(params.layout);
  const core::Layer& layer = params.layer;
  const core::Batch& batch = params.batch;
  const Stream<Decoder>& stream = params.stream;
  const Groups& groups = shared.groups;
  const unsigned slots = batch.slots();
  WarpStream<Decoder> warp(stream, shared.rings);
  groups.reset(layer.experts());
  // The last warps fetch these, while the first fetch the ids.
#pragma unroll 1
  for (int slot = blockDim.x - 1 - threadIdx.x; slot < slots; slot += blockDim.x) {
    shared.weights[slot] = batch.factors(batch.top_k.quotient(slot), batch.top_k.remainder(slot)).output;
  }
  groups.find(layer.subset, batch, stream.group_width);
  const int live_tokens = batch.live();

  const int own_tiles = params.own_share(params.tiles);
#pragma unroll 1
  for (int done = 0; done < own_tiles; done += params.round) {
    const int tiles = min(params.round, own_tiles - done);
    const auto first_row = [&](int tile) { return params.own(done + tile) * kTileRows; };
    // Deals the threads out to the tiles first, so that no index needs a division.
    const auto for_each_in_tile = [&](int count, auto visit) {
      const int shift = 32 - __clz(tiles - 1);
      const int tile = threadIdx.x & ((1 << shift) - 1);
      if (tile >= tiles) return;
#pragma unroll 1
      for (unsigned index = threadIdx.x >> shift; index < count; index += blockDim.x >> shift) {
        visit(tile, index);
      }
    };

    for_each_in_tile(*groups.count, [&](int tile, unsigned group) {
      const int expert = groups.expert[group];
      shared.jobs[tile * *groups.count + group] = {{stream.decoder.locate(0, expert, first_row(tile)),
                      stream.decoder.locate(0, expert, first_row(tile) + kSetRows)}, static_cast<int>(group), static_cast<int>(tile * slots)};
    });
    __syncthreads();  // The jobs are listed.
    warp.template run<true>(groups, shared.jobs, tiles * *groups.count,
                     [&](int job, int part, int col, float2 sums) {
                       const int slot = groups.members[shared.jobs[job].group].slot[col];
                       const int entry = ((shared.jobs[job].label + slot) << stream.team_shift) + part;
                       if (slot >= 0) shared.entries[entry][quad_index()] = sums;
                     });
    __syncthreads();  // The entries are complete.
    for_each_in_tile(slots * kSetRows, [&](int tile, unsigned index) {
      const int slot = index / kSetRows;
      finish_slot(params, shared, tile * slots + slot, slot, first_row(tile), index % kSetRows);
    });
    __syncthreads();  // Each slot's result is ready.

    const int terms = batch.combine ? int{batch.top_k} : 1;
    for_each_in_tile((batch.combine ? batch.tokens : slots) * kTileRows, [&](int tile, unsigned index) {
      const int out_row = index / kTileRows;
      const int output = first_row(tile) + index % kTileRows;
      if (output >= layer.hidden()) return;
      const float base = batch.add && out_row < live_tokens ? batch.add.at(out_row, output) : 0.0F;
      float sum = 0;
#pragma unroll 4
      for (int k = 0; k < terms; ++k) {
        const Entry& entry = shared.entries[(tile * slots + out_row * terms + k) << stream.team_shift];
        sum += (&entry[index % kSetRows].x)[index / kSetRows % 2];
      }
      batch.out.set(out_row, output, base + sum * batch.scale);
    });
    __syncthreads();  // The entries are free again.
  }
}

}  // namespace octomoe::cuda::decode
