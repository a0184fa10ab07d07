// A stable counting sort of the slots by expert. Each block places one segment of the slots.
//
// A block must know each expert's slots before its segment, and in all. In a small batch it counts
// them itself. In a large one, an earlier launch counts each segment and it adds up those counts.
// The first block also writes the row tiles and zeroes the counters.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/sm90/params.h"
#include "cuda/warp.cuh"

namespace octomoe::cuda::sm90 {

inline constexpr int kSortThreads = 512;

struct Segments {
  int count;
  int slots;     ///< In each.
  bool counted;  ///< Whether `segment_counts` is in use.
};

/// The local experts of slots `first`, `first` + kSortThreads and so on; -1 from `end` on.
template <int kCount>
__device__ __forceinline__ void load_experts(const Params& params, int first, int end,
                                             int (&experts)[kCount]) {
  const core::Array& ids = params.batch.ids;
  const core::Divisor top_k = params.batch.top_k;
  std::int64_t values[kCount];
  const auto load_as = [&](DType dtype, bool contiguous) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int slot = first + i * kSortThreads;
      const std::int64_t index =
          contiguous ? slot : ids.index(top_k.quotient(slot), top_k.remainder(slot));
      values[i] = slot < end ? core::load_int(ids.data, dtype, index) : -1;
    }
  };
  if (ids.row_stride != top_k || ids.col_stride != 1) {
    load_as(ids.dtype, false);
  } else if (ids.dtype == DType::int32) {
    load_as(DType::int32, true);
  } else {
    load_as(DType::int64, true);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) experts[i] = params.layer.subset.local(values[i]);
}

/// Turns each expert's counts (of slots `before` the segment, and the `rest`) into the first row
/// that the segment fills, which replaces `before`.
__device__ __forceinline__ void lay_out_experts(const Params& params, bool write_tiles, int* before,
                                                const int* rest) {
  // Rows in the low half and tiles in the high half share one scan.
  using Scan = cub::BlockScan<std::int64_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  const int own = core::ceil_div(params.layer.experts(), kSortThreads);
  const int begin = threadIdx.x * own;
  const int end = min(begin + own, params.layer.experts());
  std::int64_t counts = 0;
  for (int expert = begin; expert < end; ++expert) {
    const int rows = before[expert] + rest[expert];
    counts += rows + (std::int64_t{core::ceil_div(rows, kTileRows)} << 32);
  }
  Scan(scan_storage).ExclusiveSum(counts, counts);

  int row = static_cast<int>(counts);
  int tile = static_cast<int>(counts >> 32);
  for (int expert = begin; expert < end; ++expert) {
    const TileOwner owner{expert, row, before[expert] + rest[expert], tile};
    before[expert] += row;
    row += owner.rows;
    for (int done = 0; write_tiles && done < owner.rows; done += kTileRows, ++tile) {
      params.buffers.tiles[tile] = owner;
      params.buffers.gate_up_done[tile] = 0;
    }
  }
  if (write_tiles && threadIdx.x == kSortThreads - 1) *params.buffers.counters = {tile, 0, {}};
}

/// Counts slots `begin` to `end`: those below `split` into `before`, and the others into `rest`.
__device__ __forceinline__ void count_slots(const Params& params, int begin, int end, int split,
                                            int* before, int* rest) {
  constexpr int kBatch = 8;
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kSortThreads) {
    int experts[kBatch];
    load_experts(params, first, end, experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int* counter = first + i * kSortThreads < split ? before : rest;
      if (experts[i] >= 0) atomicAdd(counter + experts[i], 1);
    }
  }
}

/// Adds up the segments' counts: those before `segment` into `before`, and the others into `rest`.
__device__ __forceinline__ void add_counts(const Params& params, int segments, int segment,
                                           int* before, int* rest) {
  constexpr int kBatch = 16;
  const int experts = params.layer.experts();
  for (int index = threadIdx.x; index < core::ceil_div(segments, kBatch) * experts;
       index += kSortThreads) {
    const int expert = index % experts;
    int earlier = 0;
    int later = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int from = index / experts * kBatch + i;
      const int count =
          from < segments ? params.buffers.segment_counts[from * experts + expert] : 0;
      earlier += from < segment ? count : 0;
      later += from < segment ? 0 : count;
    }
    atomicAdd(before + expert, earlier);
    atomicAdd(rest + expert, later);
  }
}

/// `counts` is shared memory, with a place for each expert.
__device__ __forceinline__ void count_segment(const Params& params, const Segments& segments,
                                              int segment, int* counts) {
  const int experts = params.layer.experts();
  const int begin = segment * segments.slots;
  for (int i = threadIdx.x; i < experts; i += kSortThreads) counts[i] = 0;
  __syncthreads();
  count_slots(params, begin, min(begin + segments.slots, params.batch.live() * params.batch.top_k),
              0, counts, counts);
  __syncthreads();
  for (int i = threadIdx.x; i < experts; i += kSortThreads)
    params.buffers.segment_counts[segment * experts + i] = counts[i];
}

/// `counts` is shared memory, with two places for each expert.
__device__ __forceinline__ void sort_segment(const Params& params, const Segments& segments,
                                             int segment, int* counts) {
  const core::Batch& batch = params.batch;
  int* next_row = counts;
  int* rest = counts + params.layer.experts();
  const int slots = batch.live() * batch.top_k;
  const int begin = segment * segments.slots;
  const int end = min(begin + segments.slots, slots);

  for (int i = threadIdx.x; i < 2 * params.layer.experts(); i += kSortThreads) counts[i] = 0;
  __syncthreads();
  if (segments.counted) {
    add_counts(params, segments.count, segment, next_row, rest);
  } else {
    count_slots(params, 0, slots, begin, next_row, rest);
  }
  __syncthreads();
  lay_out_experts(params, segment == 0, next_row, rest);

  for (int first = begin; first < end; first += kSortThreads) {
    const int slot = first + threadIdx.x;
    int expert[1];
    load_experts(params, slot, end, expert);
    const float weight =
        slot < end ? batch.weights.at(batch.top_k.quotient(slot), batch.top_k.remainder(slot)) : 0;
    const unsigned peers = __match_any_sync(kAllLanes, expert[0]);
    const int rank = __popc(peers & lanes_below());
    int row = 0;
    // The warps take their rows in turn, which makes the order stable.
    for (int warp = 0; warp < kSortThreads / kWarp && first + warp * kWarp < end; ++warp) {
      __syncthreads();
      if (warp == threadIdx.x / kWarp && rank == 0 && expert[0] >= 0) {
        row = next_row[expert[0]];
        next_row[expert[0]] = row + __popc(peers);
      }
    }
    row = __shfl_sync(kAllLanes, row, __ffs(peers) - 1) + rank;
    if (expert[0] >= 0) params.buffers.rows[row] = {batch.top_k.quotient(slot), weight};
    if (slot >= end) continue;
    params.buffers.slot_rows[slot] = expert[0] >= 0 ? row : -1;
    params.buffers.slot_weights[slot] = core::slot_factors(batch.weight_on, weight).output;
  }
  __syncthreads();  // The block may go on to another segment.
}

}  // namespace octomoe::cuda::sm90
