// Adds each token's partial results in FP32, in the order of its ids. A warp takes 256 columns of a
// row. Memory traffic is the limit, so each lane has several slots' loads in flight.
#include "cuda/general/combine.h"

#include "cuda/ptx/pdl.cuh"
#include "cuda/rows/octet.cuh"

namespace octomoe::cuda::general {
namespace {

constexpr int kWarps = 4;

struct Job {
  core::Batch batch;
  core::Subset subset;
  core::Array partials;
  int hidden;
};

/// Adds the slots `first` + i for each lane i in `lanes`, which has that slot's weight.
template <DType kType>
__device__ __forceinline__ void add_slots(const core::Array& partials, int first, unsigned lanes,
                                          float weight, int col, Octet& sums) {
  constexpr int kWords = core::size_bytes(kType) / 2;
  constexpr int kInFlight = 8 / kWords;
  const auto* start = static_cast<const uint4*>(partials.data) + col / 8 * kWords;
  const std::int64_t stride = partials.row_stride / 8 * kWords;
  while (lanes != 0) {
    uint4 bits[kInFlight][kWords] = {};
    float weights[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (lanes == 0) continue;
      const int lane = __ffs(lanes) - 1;
      lanes &= lanes - 1;
      weights[i] = __shfl_sync(kAllLanes, weight, lane);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        if (col < partials.row_stride)
          bits[i][word] = __ldcs(start + (first + lane) * stride + word);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      Octet values;
      if constexpr (kType == DType::fp32) {
        memcpy(values, bits[i], sizeof(values));
      } else {
        unpack(bits[i][0], kType, values);
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += weights[i] * values[j];
    }
  }
}

template <DType kType>
__global__ void __launch_bounds__(kWarps* kWarp, 6)
    combine_kernel(const __grid_constant__ Job job) {
  const core::Batch& batch = job.batch;
  const int pieces = core::ceil_div(job.hidden, kWarpOctetCols);
  const int terms = batch.combine ? int{batch.top_k} : 1;
  pdl_wait_and_trigger();
  for_each_by_warp(batch.out_rows() * pieces, [&](int index) {
    const int row = index / pieces;
    const int col = index % pieces * kWarpOctetCols + lane_index() * 8;
    const int token = batch.top_k.quotient(row * terms);
    const bool live = token < batch.live();
    Octet sums = {};
    for (int first = row * terms; live && first < (row + 1) * terms; first += kWarp) {
      const int slot = min(first + lane_index(), (row + 1) * terms - 1);
      const int k = slot - token * batch.top_k;
      const float weight = batch.factors(token, k).output;
      const bool held = job.subset.local(batch.ids.int_at(token, k)) >= 0;
      const unsigned lanes = __ballot_sync(kAllLanes, held && slot == first + lane_index());
      if (lanes == 0 && batch.leaves_skipped) return;
      add_slots<kType>(job.partials, first, lanes, weight, col, sums);
    }
    Octet results[1] = {};
    if (batch.add && live) load_octets(batch.add, row, col, job.hidden, results);
#pragma unroll
    for (int i = 0; i < 8; ++i) results[0][i] += sums[i] * batch.scale;
    store_octet(batch.out, row, col, job.hidden, results[0]);
  });
}

}  // namespace

void combine(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
             const core::Array& partials) {
  const int warps = batch.out_rows() * core::ceil_div(layer.hidden(), kWarpOctetCols);
  queue.launch_with_pdl(
      partials.dtype == DType::fp32 ? combine_kernel<DType::fp32> : combine_kernel<DType::bf16>,
      {core::ceil_div(warps, kWarps), kWarps * kWarp},
      Job{batch, layer.subset, partials, layer.hidden()});
}

}  // namespace octomoe::cuda::general
