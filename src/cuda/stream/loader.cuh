// The loader warps of both decode GEMMs. They share their issue slots with the math warps, so all
// that can be is worked out once for each job.
#pragma once

#include "cuda/stream/groups.cuh"
#include "cuda/stream/ring.cuh"

namespace octomoe::cuda::stream {

/// A loader warp. `Jobs` walks through its team's jobs, with done(), group(), first_row(set) and
/// next().
template <class Weights, class Jobs>
class LoaderWarp {
 public:
  /// The sources are as for Weights::Loader.
  __device__ __forceinline__ LoaderWarp(const Stream& stream, const Rings& rings,
                                        const Groups& groups, const Source& source,
                                        const Source& either, int experts)
      : stream_(stream),
        rings_(rings),
        groups_(groups),
        loader_(source, either, experts),
        first_col_(first_col(stream)),
        lane_(kept(lane_index())) {}

  /// Fetches the weights for a ring of stages ahead of their activations.
  __device__ __forceinline__ void fetch_early(Jobs jobs) {
    Cursor<Weights> cursor(stream_, rings_);
#pragma unroll 1
    for (int left = stream_.depth; left > 0 && !jobs.done(); jobs.next()) {
      loader_.start(groups_.expert[jobs.group()], jobs.first_row(lane_ / 16));
#pragma unroll 1
      for (int col = first_col_; left > 0 && col < stream_.cols; col += stream_.team_cols()) {
        fetch_weights(cursor, col);
        --left;
        cursor.advance();
      }
    }
  }

  /// Fetches every stage, without the weights of the first `early`.
  __device__ __forceinline__ void run(Jobs jobs, int early) {
    Cursor<Weights> cursor(stream_, rings_);
#pragma unroll 1
    for (; !jobs.done(); jobs.next()) {
      const int slot = groups_.members[jobs.group()].slot[lane_ % kMaxGroupSlots];
      loader_.start(groups_.expert[jobs.group()], jobs.first_row(lane_ / 16));
      const int own_row = stream_.slots_per_row.quotient(slot);
      const int count = __popc(__ballot_sync(kAllLanes, slot >= 0) % (1U << kMaxGroupSlots));
      const std::uint16_t* first = row_start(own_row, 0);
      int col = first_col_;
#pragma unroll 1
      do {
        if (early-- <= 0) {
          cursor.slot().template acquire<Proxy::generic>(cursor.parity());
          fetch_weights(cursor, col);
        }
        fetch_row(cursor, 0, first, col);
#pragma unroll 1
        for (int column = 1; column < count; ++column) {
          fetch_row(cursor, column, row_start(own_row, column), col);
        }
        cursor.slot().commit_cp_async();
        cursor.advance();
        col += stream_.team_cols();
      } while (col < stream_.cols);
    }
  }

 private:
  __device__ __forceinline__ void fetch_weights(const Cursor<Weights>& cursor, int col) const {
    loader_.fetch(col, cursor.stage());
    cursor.slot().commit_as_warp();  // For the loader's ordinary stores.
  }

  /// Lane `column` passes that column's row.
  __device__ __forceinline__ const std::uint16_t* row_start(int own_row, int column) const {
    const unsigned row = __shfl_sync(kAllLanes, own_row, column);
    return stream_.activations + row * stream_.activation_stride + lane_ * 8;
  }

  __device__ __forceinline__ void fetch_row(const Cursor<Weights>& cursor, int column,
                                            const std::uint16_t* start, int col) const {
    cp_async_16_zfill(shared_address(cursor.stage().rows) + row_offset(column, lane_), start + col,
                      static_cast<int>(col + lane_ * 8) < stream_.cols);
  }

  const Stream& stream_;
  const Rings& rings_;
  const Groups& groups_;
  typename Weights::Loader loader_;
  int first_col_;
  unsigned lane_;
};

}  // namespace octomoe::cuda::stream
