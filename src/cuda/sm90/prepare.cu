// The first kernel of the wgmma pipeline. Its first blocks sort, while the rest quantise x.
//
// The sort is a stable counting sort with no communication between blocks: each counts every slot,
// noting how many come before its own segment, and then places that segment. The first also writes
// the row tiles and zeroes the counters. Memory traffic limits the quantising.
#include <cub/block/block_scan.cuh>

#include "cuda/dependency.cuh"
#include "cuda/octet.cuh"
#include "cuda/sm90/params.h"
#include "cuda/warp.cuh"

namespace octomoe::cuda::sm90 {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kMaxSegments = 32;

/// A warp quantises this many octets in each lane at a time.
constexpr int kOctets = 4;
constexpr int kPieceCols = kOctets * kWarpOctetCols;

struct PrepareParams : Params {
  int segments;
  int segment_slots;
  int pieces;  ///< Of x, to quantise.
};

/// The local experts of slots `first`, `first` + kThreads and so on; -1 from `end` on.
template <int kCount>
__device__ __forceinline__ void load_experts(const Params& params, int first, int end,
                                             int (&experts)[kCount]) {
  const core::Array& ids = params.batch.ids;
  const core::Divisor top_k = params.batch.top_k;
  std::int64_t values[kCount];
  const auto load_as = [&](DType dtype, bool contiguous) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int slot = first + i * kThreads;
      const std::int64_t index = contiguous ? slot : ids.index(top_k.quotient(slot), top_k.remainder(slot));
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
__device__ void lay_out_experts(const Params& params, bool write_tiles, int* before,
                                const int* rest) {
  // Rows in the low half and tiles in the high half share one scan.
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  const int own = core::ceil_div(params.layer.experts(), kThreads);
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
  if (write_tiles && threadIdx.x == kThreads - 1) *params.buffers.counters = {tile, 0};
}

__device__ void sort_segment(const PrepareParams& params, int segment) {
  extern __shared__ int counts[];
  const core::Batch& batch = params.batch;
  int* next_row = counts;
  int* rest = counts + params.layer.experts();
  const int slots = batch.live() * batch.top_k;
  const int begin = segment * params.segment_slots;
  const int end = min(begin + params.segment_slots, slots);

  for (int i = threadIdx.x; i < 2 * params.layer.experts(); i += kThreads) counts[i] = 0;
  __syncthreads();
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < slots; first += kBatch * kThreads) {
    int experts[kBatch];
    load_experts(params, first, slots, experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int* counter = first + i * kThreads < begin ? next_row : rest;
      if (experts[i] >= 0) atomicAdd(counter + experts[i], 1);
    }
  }
  __syncthreads();
  lay_out_experts(params, segment == 0, next_row, rest);

  for (int first = begin; first < end; first += kThreads) {
    const int slot = first + threadIdx.x;
    int expert[1];
    load_experts(params, slot, end, expert);
    const bool weighted = expert[0] >= 0 && batch.weight_on != WeightOn::output;
    const float weight = weighted ? batch.weights.at(batch.top_k.quotient(slot), batch.top_k.remainder(slot)) : 1.0F;
    const unsigned peers = __match_any_sync(kAllLanes, expert[0]);
    const int rank = __popc(peers & lanes_below());
    int row = 0;
    // The warps take their rows in turn, which makes the order stable.
    for (int warp = 0; warp < kWarps && first + warp * kWarp < end; ++warp) {
      __syncthreads();
      if (warp == threadIdx.x / kWarp && rank == 0 && expert[0] >= 0) {
        row = next_row[expert[0]];
        next_row[expert[0]] = row + __popc(peers);
      }
    }
    row = __shfl_sync(kAllLanes, row, __ffs(peers) - 1) + rank;
    if (expert[0] >= 0) params.buffers.rows[row] = {slot, weight};
  }
  __syncthreads();  // The block may go on to another segment.
}

/// Whether any slot of `token` is for an expert held here. The whole warp calls it.
__device__ bool is_needed(const Params& params, int token) {
  const core::Subset& subset = params.layer.subset;
  if (subset.count == subset.total) return true;  // Too likely to be worth a look.
  bool needed = false;
  for (int k = lane_index(); k < params.batch.top_k; k += kWarp) {
    needed |= subset.local(params.batch.ids.int_at(token, k)) >= 0;
  }
  return __any_sync(kAllLanes, needed);
}

/// Quantises one piece of one row of x. FP8 input keeps its codes and its scales.
__device__ void quantize_piece(const Params& params, int piece) {
  const core::Rows& source = params.batch.x;
  const Fp8Rows& target = params.buffers.x;
  const int row_pieces = core::ceil_div(params.layer.hidden(), kPieceCols);
  const int token = piece / row_pieces;
  const int first_col = piece % row_pieces * kPieceCols + lane_index() * 8;
  if (token >= params.batch.live() || !is_needed(params, token)) return;

  Octet octets[kOctets];
  load_octets(source.values, token, first_col, params.layer.hidden(), octets);
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    const int col = first_col + i * kWarpOctetCols;
    QuantizedOctet quantized = quantize_block(octets[i]);
    if (col >= target.stride) continue;
    if (source.scales) quantized = {to_fp8(octets[i], 1), source.scales.at(token, col / kStepCols)};
    *reinterpret_cast<uint2*>(target.codes + token * target.stride + col) = quantized.codes;
    if (col % kStepCols == 0) {
      target.scales[token * target.scale_row_stride + col / kStepCols] = quantized.scale;
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    prepare_kernel(const __grid_constant__ PrepareParams params) {
  take_turn();
  const int tasks = params.segments + core::ceil_div(params.pieces, kWarps);
  for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int piece = (task - params.segments) * kWarps + warp_index();
    if (task < params.segments) {
      sort_segment(params, task);
    } else if (piece < params.pieces) {
      quantize_piece(params, piece);
    }
  }
}

}  // namespace

void prepare(const Queue& queue, const Params& params, bool stage_x) {
  const int slots = params.batch.slots();
  const int segment_slots = core::round_up(core::ceil_div(slots, kMaxSegments), kThreads);
  const int row_pieces = stage_x ? core::ceil_div(params.layer.hidden(), kPieceCols) : 0;
  const PrepareParams all{params, core::ceil_div(slots, segment_slots), segment_slots,
                          params.batch.tokens * row_pieces};
  queue.launch(prepare_kernel,
               {all.segments + core::ceil_div(all.pieces, kWarps), kThreads,
                2 * params.layer.experts() * sizeof(int)},
               all);
}

}  // namespace octomoe::cuda::sm90
