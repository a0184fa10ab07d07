// The inner loop of both decode GEMMs.
//
// A job multiplies two sets of 8 weight rows by the rows of a group, on mma.m16n8k16. A team of
// warps shares a job, each taking every so many stages, so that together they read long runs of
// each row. A dot product ignores the order of its terms, so each lane takes 16 consecutive weights
// and the matching activations, and nothing is repacked.
//
// Weight traffic is the limit. Each warp keeps a ring of stages in flight, across the ends of jobs
// and any barriers. The ring is in shared memory because ptxas puts all the loads of a ring in
// registers on one scoreboard, so that waiting for one waits for them all.
#pragma once

#include <cstdint>

#include "cuda/copy.cuh"
#include "cuda/decode/decoders.cuh"
#include "cuda/decode/groups.cuh"
#include "cuda/warp.cuh"

namespace octomoe::cuda::decode {

/// Blocks of 6, 10 and 12 warps were slower on an H100.
inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarp;

/// A team is at most 4 warps. On an H100, 8 helped one layer and hurt another.
inline constexpr int kMaxTeamWarps = 4;

/// What one GEMM streams.
struct Stream {
  const std::uint16_t* activations;  ///< BF16; rows are 16-byte aligned and fill whole steps.
  std::int64_t activation_stride;
  core::Divisor slots_per_row;
  int cols;        ///< In whole steps.
  int team_shift;  ///< A team is 2^team_shift warps, each with at least one stage of every job.
  int group_width;
  int depth;  ///< The stages in a warp's ring: 2 or 3.
  int stage_bytes;

  __device__ int team_warps() const { return 1 << team_shift; }
  __device__ int teams() const { return kWarps >> team_shift; }
};

/// One warp's sums for one slot: for each row of a set, those of the two sets.
using Entry = float2[kSetRows];

/// A lane's part of a job's result: its quad's row of each set, in two columns.
struct Sums {
  float values[4] = {};

  __device__ __forceinline__ static int column(int i) { return 2 * lane_in_quad() + i; }
  __device__ __forceinline__ void store(int i, Entry& entry) const {
    entry[quad_index()] = make_float2(values[i], values[i + 2]);
  }
};

__device__ __forceinline__ void mma_bf16(float (&sums)[4], const std::uint32_t (&a)[4],
                                         std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <class Step>
__device__ __forceinline__ void add_step(Sums& sums, const Step& weights, const Bf16Runs& rows) {
  float products[4] = {};
#pragma unroll
  for (int run = 0; run < 2; ++run) {
#pragma unroll
    for (int index = 0; index < 8; index += 2) {
      std::uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = weights.pair(i % 2, run, index + i / 2);
      mma_bf16(products, a, rows.pairs[run][index], rows.pairs[run][index + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums.values[i] += weights.scale(i / 2) * products[i];
}

/// One warp's share of its team's jobs. `Jobs` walks through those, with
/// done(), group(), first_row(set) and next().
template <class Decoder, class Jobs>
class WarpStream {
 public:
  /// `matrix` is that of the lane's own set, and `rings` the shared memory for all the warps.
  __device__ __forceinline__ WarpStream(const Stream& stream, const core::Matrix& matrix,
                                        int experts, const Groups& groups, std::uint8_t* rings)
      : stream_(stream),
        groups_(groups),
        decoder_(matrix, experts),
        ring_(rings + warp_index() * stream.depth * stream.stage_bytes),
        first_col_((warp_index() & (stream.team_warps() - 1)) * kStageCols) {}

  /// Fills the ring. Weights may come first, in a call of their own.
  template <bool kWeights, bool kActivations>
  __device__ __forceinline__ void start(const Jobs& jobs) {
    ahead_ = jobs;
    col_ = first_col_;
#pragma unroll 1
    for (int i = 0; i < stream_.depth; ++i) {
      fetch<kWeights, kActivations>(ring_ + i * stream_.stage_bytes);
    }
  }

  /// Runs the next job.
  __device__ __forceinline__ Sums multiply() {
    // An empty column reads another's row, or stale bytes. They reach only its own unused sums.
    const int row =
        Decoder::kStageBytes + min(quad_index(), stream_.group_width - 1) * kBf16RowBytes;
    Sums sums;
    int col = first_col_;
#pragma unroll 1
    do {
      std::uint8_t* stage = ring_ + index_ * stream_.stage_bytes;
      index_ = index_ + 1 == stream_.depth ? 0 : index_ + 1;
      if (stream_.depth == 2) wait_for_copy_batches<1>();
      wait_for_copy_batches<2>();
      __syncwarp();  // Every lane's copies have landed.
      const typename Decoder::Step first(decoder_, stage, 0);
      const typename Decoder::Step second(decoder_, stage, 1);
      Bf16Runs rows[kStageSteps];
      rows[0].read(stage + row, 0);
      add_step(sums, first, rows[0]);
      rows[1].read(stage + row, 1);
      __syncwarp();  // Every lane has read them.
      fetch<true, true>(stage);
      if (col + kStepCols < stream_.cols) add_step(sums, second, rows[1]);
      col += kStageCols << stream_.team_shift;
    } while (col < stream_.cols);
    return sums;
  }

 private:
  template <bool kWeights, bool kActivations>
  __device__ __forceinline__ void fetch(std::uint8_t* stage) {
    if (!ahead_.done()) {
      if (col_ == first_col_) {
        if (kWeights) decoder_.start(groups_.expert[ahead_.group()], ahead_.first_row(own_set()));
        if (kActivations) start_activations(groups_.members[ahead_.group()].slot[quad_index()]);
      }
      if (kWeights) decoder_.fetch(col_, stage);
      if (kActivations && row_ != nullptr) fetch_activations(stage);
      col_ += kStageCols << stream_.team_shift;
      if (col_ >= stream_.cols) {
        col_ = first_col_;
        ahead_.next();
      }
    }
    end_copy_batch();
  }

  __device__ __forceinline__ void start_activations(int slot) {
    const std::int64_t first = stream_.slots_per_row.quotient(slot) * stream_.activation_stride;
    row_ = slot < 0 ? nullptr : stream_.activations + first + lane_in_quad() * 8;
  }

  /// Each quad copies its column's row.
  __device__ __forceinline__ void fetch_activations(std::uint8_t* stage) const {
    const std::uint32_t target = shared_address(stage) + Decoder::kStageBytes +
                                 quad_index() * kBf16RowBytes + lane_in_quad() * 16;
#pragma unroll
    for (int i = 0; i < kStageCols / 32; ++i) {
      if (i < kStepCols / 32 || col_ + kStepCols < stream_.cols) {
        copy_16(target + i * 64, row_ + col_ + i * 32);
      }
    }
  }

  const Stream& stream_;
  const Groups& groups_;
  Decoder decoder_;
  std::uint8_t* ring_;
  int first_col_;
  int index_ = 0;  ///< Of the stage to multiply next.
  Jobs ahead_;     ///< The job being fetched.
  int col_ = 0;    ///< Where its next stage starts.
  const std::uint16_t* row_ = nullptr;
};

}  // namespace octomoe::cuda::decode
