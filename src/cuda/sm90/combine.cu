// The last kernel of the wgmma pipeline:
//
//   y[token, :] = add[token, :] + scale * sum over k of w[token, k] * partials[row of slot (token,
//   k), :]
//
// in FP32 and in the order of k, so that the bits repeat. One warp takes 512 columns of one token.
// Memory traffic is the limit, so partials that are still in L2 are dropped there once read.
#include "cuda/cache.cuh"
#include "cuda/dependency.cuh"
#include "cuda/octet.cuh"
#include "cuda/sm90/params.h"
#include "cuda/warp.cuh"

namespace octomoe::cuda::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kOctets = 2;
constexpr int kPieceCols = kOctets * kWarpOctetCols;
constexpr int kSlotsInFlight = 4;

/// Adds `count` slots of a token, from `first_k` on, to `sums`, in the partials' own order.
__device__ __forceinline__ void add_slots(const Params& params, int token, int first_k, int count,
                                          int col, Octet (&sums)[kOctets]) {
  const core::Batch& batch = params.batch;
  const Buffers& buffers = params.buffers;
  int own_row = -1;
  float own_weight = 0;
  if (lane_index() < count) {
    own_row = buffers.slot_rows[token * batch.top_k + first_k + lane_index()];
    own_weight = batch.factors(token, first_k + lane_index()).output;
  }
  unsigned pending = __ballot_sync(kAllLanes, own_row >= 0);
  wait_for_predecessor();

  while (pending != 0) {
    uint4 bits[kSlotsInFlight][kOctets] = {};
    float weights[kSlotsInFlight] = {};
#pragma unroll
    for (int s = 0; s < kSlotsInFlight; ++s) {
      if (pending == 0) continue;
      const int k = __ffs(pending) - 1;
      pending &= pending - 1;
      weights[s] = __shfl_sync(kAllLanes, own_weight, k);
      const std::uint16_t* first =
          buffers.partials + col +
          std::int64_t{__shfl_sync(kAllLanes, own_row, k)} * buffers.partial_stride;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const int offset = i * kWarpOctetCols;
        if (col + offset >= buffers.partial_stride) continue;
        bits[s][i] = __ldcs(reinterpret_cast<const uint4*>(first + offset));
      }
    }
#pragma unroll
    for (int s = 0; s < kSlotsInFlight; ++s) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        Octet values;
        unpack(bits[s][i], DType::bf16, values);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[i][j] += weights[s] * values[j];
      }
    }
  }
  if (!buffers.keep_in_l2) return;
  __syncwarp();  // Every lane has its values, which nobody needs again.
  const int first_col = col - lane_index() * 8;
#pragma unroll
  for (int offset = 0; offset < kPieceCols; offset += kLineBytes / sizeof(std::uint16_t)) {
    if (own_row < 0 || first_col + offset >= buffers.partial_stride) continue;
    discard_line(buffers.partials + std::int64_t{own_row} * buffers.partial_stride + first_col +
                 offset);
  }
}

/// Undoes the order of kPartialRun. A lane holds (g, j) for its two g; it wants its own j.
__device__ __forceinline__ void restore_order(Octet& values) {
  float even[4] = {values[0], values[1], values[2], values[3]};
  float odd[4] = {values[4], values[5], values[6], values[7]};
  transpose_quad(even);
  transpose_quad(odd);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = even[i];
    values[2 * i + 1] = odd[i];
  }
}

__host__ __device__ int out_rows(const core::Batch& batch) {
  return batch.combine ? batch.tokens : batch.slots();
}

__global__ void __launch_bounds__(kThreads, 6)
    combine_kernel(const __grid_constant__ Params params) {
  const core::Batch& batch = params.batch;
  const int hidden = params.layer.hidden();
  const int row_pieces = core::ceil_div(hidden, kPieceCols);
  for_each_by_warp(out_rows(batch) * row_pieces, [&](int piece) {
    const int row = piece / row_pieces;
    const int col = piece % row_pieces * kPieceCols + lane_index() * 8;
    const int token = batch.combine ? row : batch.top_k.quotient(row);
    const bool live = token < batch.live();

    Octet sums[kOctets] = {};
    const int first_k = batch.combine ? 0 : batch.top_k.remainder(row);
    const int end_k = batch.combine ? int{batch.top_k} : first_k + 1;
    for (int k = first_k; live && k < end_k; k += kWarp) {
      add_slots(params, token, k, end_k - k, col, sums);
    }
    take_turn();

    Octet results[kOctets] = {};
    if (batch.add && live) load_octets(batch.add, token, col, hidden, results);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      restore_order(sums[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) results[i][j] += sums[i][j] * batch.scale;
      store_octet(batch.out, row, col + i * kWarpOctetCols, hidden, results[i]);
    }
  });
}

}  // namespace

void combine(const Queue& queue, const Params& params) {
  const int pieces = out_rows(params.batch) * core::ceil_div(params.layer.hidden(), kPieceCols);
  queue.launch(combine_kernel, {core::ceil_div(pieces, kThreads / kWarp), kThreads}, params);
}

}  // namespace octomoe::cuda::sm90
