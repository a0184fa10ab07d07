// What comes before the GEMMs in the wgmma pipeline: sorting the slots, and quantising x.
//
// One launch does both, in different blocks. A large batch adds a launch before it that counts, and
// x in sorted order is quantised by a launch after it. Memory traffic limits the quantising.
#include "cuda/dependency.cuh"
#include "cuda/octet.cuh"
#include "cuda/sm90/sort.cuh"

namespace octomoe::cuda::sm90 {
namespace {

constexpr int kWarps = kSortThreads / kWarp;

/// Up to this many slots, counting them all in every block is faster than another launch.
constexpr int kMaxRecountedSlots = 16384;

/// A warp quantises this many octets in each lane at a time.
constexpr int kOctets = 4;
constexpr int kPieceCols = kOctets * kWarpOctetCols;

struct PrepareParams : Params {
  Segments segments;
  int pieces;  ///< Of x, to quantise.
};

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

/// One warp's piece of a row of x, in FP8. FP8 input keeps its codes and its scales.
class Piece {
 public:
  __device__ __forceinline__ Piece(const Params& params, int index) {
    const int row_pieces = core::ceil_div(params.layer.hidden(), kPieceCols);
    token_ = index / row_pieces;
    first_col_ = index % row_pieces * kPieceCols + lane_index() * 8;
  }

  __device__ int token() const { return token_; }

  __device__ __forceinline__ void load(const Params& params) {
    const core::Rows& source = params.batch.x;
    Octet octets[kOctets];
    load_octets(source.values, token_, first_col_, params.layer.hidden(), octets);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int col = min(first_col_ + i * kWarpOctetCols, params.layer.hidden() - 1);
      octets_[i] = quantize_block(octets[i]);
      if (source.scales)
        octets_[i] = {to_fp8(octets[i], 1), source.scales.at(token_, col / kStepCols)};
    }
  }

  __device__ __forceinline__ void store(const Params& params, int row) const {
    const Fp8Rows& target = params.buffers.x;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int col = first_col_ + i * kWarpOctetCols;
      if (col / kStepCols * kStepCols >= params.layer.hidden()) continue;
      *reinterpret_cast<uint2*>(target.codes + row * target.stride + col) = octets_[i].codes;
      if (col % kStepCols != 0) continue;
      target.scales[row * target.scale_row_stride + col / kStepCols * target.scale_step_stride] =
          octets_[i].scale;
    }
  }

 private:
  int token_;
  int first_col_;
  QuantizedOctet octets_[kOctets];
};

__global__ void __launch_bounds__(kSortThreads, 1)
    count_kernel(const __grid_constant__ PrepareParams params) {
  extern __shared__ int counts[];
  take_turn();
  for (int segment = blockIdx.x; segment < params.segments.count; segment += gridDim.x) {
    count_segment(params, params.segments, segment, counts);
  }
}

__global__ void __launch_bounds__(kSortThreads, 2)
    prepare_kernel(const __grid_constant__ PrepareParams params) {
  extern __shared__ int counts[];
  take_turn();
  const int segments = params.segments.count;
  const int tasks = segments + core::ceil_div(params.pieces, kWarps);
  for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int index = (task - segments) * kWarps + warp_index();
    if (task < segments) {
      sort_segment(params, params.segments, task, counts);
    } else if (index < params.pieces) {
      Piece piece(params, index);
      if (piece.token() >= params.batch.live() || !is_needed(params, piece.token())) continue;
      piece.load(params);
      piece.store(params, piece.token());
    }
  }
}

constexpr int kScatterThreads = 128;

/// Quantises x into sorted order.
__global__ void __launch_bounds__(kScatterThreads, 6)
    scatter_kernel(const __grid_constant__ PrepareParams params) {
  const int top_k = params.batch.top_k;
  take_turn();
  for_each_by_warp(params.pieces, [&](int index) {
    Piece piece(params, index);
    if (piece.token() >= params.batch.live()) return;
    for (int first = 0; first < top_k; first += kWarp) {
      const int k = first + lane_index();
      const int row = k < top_k ? params.buffers.slot_rows[piece.token() * top_k + k] : -1;
      // Unless the token may be for other ranks alone, its load need not wait for its rows.
      const core::Subset& subset = params.layer.subset;
      if (subset.count != subset.total && !__any_sync(kAllLanes, row >= 0)) continue;
      piece.load(params);
      for (unsigned left = __ballot_sync(kAllLanes, row >= 0); left != 0; left &= left - 1) {
        piece.store(params, __shfl_sync(kAllLanes, row, __ffs(left) - 1));
      }
    }
  });
}

}  // namespace

void prepare(const Queue& queue, const Params& params, bool stage_x) {
  const int slots = params.batch.slots();
  const int segment_slots = core::round_up(core::ceil_div(slots, kMaxSegments), kSortThreads);
  const Segments segments{core::ceil_div(slots, segment_slots), segment_slots,
                          slots > kMaxRecountedSlots};
  const std::size_t counts_bytes = 2 * params.layer.experts() * sizeof(int);
  const int pieces =
      stage_x ? params.batch.tokens * core::ceil_div(params.layer.hidden(), kPieceCols) : 0;

  PrepareParams all{params, segments, params.buffers.x_is_sorted ? 0 : pieces};
  if (segments.counted)
    queue.launch(count_kernel, {segments.count, kSortThreads, counts_bytes}, all);
  queue.launch(prepare_kernel,
               {segments.count + core::ceil_div(all.pieces, kWarps), kSortThreads, counts_bytes},
               all);
  if (params.buffers.x_is_sorted) {
    all.pieces = pieces;
    queue.launch(scatter_kernel, {core::ceil_div(pieces, kScatterThreads / kWarp), kScatterThreads},
                 all);
  }
}

}  // namespace octomoe::cuda::sm90
