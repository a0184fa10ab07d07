// The inner loop of both decode GEMMs.
//
// A job multiplies two sets of 8 weight rows by the rows of a group, on mma.m16n8k16. A team of
// warps shares a job, each taking every so many steps of 128 columns, so that together they read
// long runs of each row. A dot product ignores the order of its terms, so each lane takes 16
// consecutive weights and the matching activations, and nothing is repacked.
//
// Weight traffic is the limit. Each warp keeps a ring of steps in flight, across the ends of jobs,
// and needs no barrier with the others. The ring is in shared memory because ptxas puts all the
// loads of a ring in registers on one scoreboard, so that waiting for one waits for them all.
#pragma once

#include <cstdint>

#include "cuda/copy.cuh"
#include "cuda/decode/decoders.cuh"
#include "cuda/decode/groups.cuh"
#include "cuda/dependency.cuh"
#include "cuda/warp.cuh"

namespace octomoe::cuda::decode {

struct Job {
  uint2 sets[2];  ///< The decoder's locations.
  int group;
  int label;  ///< The kernel's own.
};

/// What one GEMM streams.
template <class Decoder>
struct Stream {
  Decoder decoder;
  const std::uint16_t* activations;  ///< BF16; rows are 16-byte aligned and fill whole steps.
  std::int64_t activation_stride;
  core::Divisor slots_per_row;
  int steps;
  int team_shift;  ///< A team is 2^team_shift warps: at most `steps`, and dividing the block's.
  int group_width;
  int depth;  ///< The steps in a warp's ring.

  __host__ __device__ int stage_bytes() const { return Decoder::kStageBytes + group_width * kBf16RowBytes; }
};

__device__ __forceinline__ void mma_bf16(float (&sums)[4], const std::uint32_t (&a)[4],
                                         std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <class Piece>
__device__ __forceinline__ void add_step(float (&sums)[4], const Piece& weights,
                                         const std::uint32_t (&activations)[2][8]) {
  float products[2][4] = {};
#pragma unroll
  for (int index = 0; index < 8; index += 2) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      std::uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = weights.pair(i % 2, run, index + i / 2);
      mma_bf16(products[run], a, activations[run][index], activations[run][index + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += weights.scale(i / 2) * (products[0][i] + products[1][i]);
}

/// One warp's share of a block's jobs.
template <class Decoder>
class WarpStream {
 public:
  /// `rings` is the shared memory for all the block's warps.
  __device__ __forceinline__ WarpStream(const Stream<Decoder>& stream, std::uint8_t* rings)
      : stream_(stream), fetcher_(stream.decoder) {
    const int warp = warp_index();
    first_ = {warp >> stream.team_shift, warp & ((1 << stream.team_shift) - 1)};
    ring_ = rings + warp * stream.depth * stream.stage_bytes();
  }

  /// Runs the first `count` of `jobs`. Each warp of a job's team calls emit(job, part, column, sums)
  /// for its lanes' two columns, with the sums for the lane's row of each set. With kWait, the first
  /// weights are fetched before waiting for the kernel that writes the activations.
  template <bool kWait, class Emit>
  __device__ __forceinline__ void run(const Groups& groups, const Job* jobs, int count, Emit emit) {
    Place ahead = first_;
    const auto fetch = [&](std::uint8_t* stage, bool weights, bool activations) {
      if (ahead.job < count) {
        const bool starts = ahead.step == first_.step;
        if (weights) {
          if (starts) fetcher_.start(jobs[ahead.job].sets);
          fetcher_.fetch(ahead.step, stage);
        }
        if (activations) {
          if (starts) start_activations(groups.members[jobs[ahead.job].group].slot[quad_index()]);
          fetch_activations(ahead.step, stage);
        }
        advance(ahead);
      }
      if (activations) end_copy_batch();
    };
    const auto fill_ring = [&](bool weights, bool activations) {
      ahead = first_;
#pragma unroll 1
      for (int i = 0; i < stream_.depth; ++i) fetch(ring_ + i * stream_.stage_bytes(), weights, activations);
    };
    fill_ring(true, !kWait);
    if (kWait) {
      take_turn();
      fill_ring(false, true);
    }

    const int own_row = Decoder::kStageBytes + min(quad_index(), stream_.group_width - 1) * kBf16RowBytes;
    float sums[4] = {};
    int index = 0;
#pragma unroll 1
    for (Place place = first_; place.job < count;) {
      std::uint8_t* stage = ring_ + index * stream_.stage_bytes();
      index = index + 1 == stream_.depth ? 0 : index + 1;
      if (stream_.depth == 2) wait_for_copy_batches<1>();  // KNOB
      if (stream_.depth == 3) wait_for_copy_batches<2>();  // KNOB
      if (stream_.depth == 4) wait_for_copy_batches<3>();  // KNOB
      wait_for_copy_batches<5>();
      __syncwarp();  // Every lane's copies have landed.
      const typename Decoder::Piece weights(stream_.decoder, stage);
      alignas(16) std::uint32_t activations[2][8];
      read_bf16_runs(stage + own_row, activations);
      __syncwarp();  // Every lane has read them.
      fetch(stage, true, true);
      add_step(sums, weights, activations);

      const int job = place.job;
      if (advance(place)) {
        emit(job, first_.step, 2 * lane_in_quad(), make_float2(sums[0], sums[2]));
        emit(job, first_.step, 2 * lane_in_quad() + 1, make_float2(sums[1], sums[3]));
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
      }
    }
  }

 private:
  struct Place {
    int job;
    int step;
  };

  /// Moves to the warp's next step, and returns whether that ended a job.
  __device__ __forceinline__ bool advance(Place& place) const {
    place.step += 1 << stream_.team_shift;
    if (place.step < stream_.steps) return false;
    place = {place.job + static_cast<int>(blockDim.x / kWarp >> stream_.team_shift), first_.step};
    return true;
  }

  __device__ __forceinline__ void start_activations(int slot) {
    present_ = slot >= 0;
    row_ = stream_.activations + stream_.slots_per_row.quotient(slot) * stream_.activation_stride +
           lane_in_quad() * 8;
  }

  /// Each quad copies its column's row. An empty column keeps whatever the stage held, which
  /// reaches only its own unused sums.
  __device__ __forceinline__ void fetch_activations(int step, std::uint8_t* stage) const {
    if (!present_) return;
    const std::uint32_t target = shared_address(stage) + Decoder::kStageBytes +
                                 quad_index() * kBf16RowBytes + lane_in_quad() * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) copy_16(target + i * 64, row_ + step * kStepCols + i * 32);
  }

  const Stream<Decoder>& stream_;
  typename Decoder::Fetcher fetcher_;
  Place first_;
  std::uint8_t* ring_;
  const std::uint16_t* row_ = nullptr;
  bool present_ = false;
};

}  // namespace octomoe::cuda::decode
