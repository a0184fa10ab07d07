// What both places that combine have in common:
//
//   y[token, :] = add[token, :] + scale * sum over k of w[token, k] * partials[row of that slot, :]
//
// in FP32 and in the order of k, so that the bits are the same in either.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/sorted/intermediates.cuh"

namespace octomoe::cuda::sorted {

/// Adds eight partial results, in their own order.
template <Format kFormat>
__device__ __forceinline__ void add_term(Octet& sums, float weight, uint4 bits) {
  Octet values;
  unpack_partials<kFormat>(bits, values);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += weight * values[i];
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

/// Writes the octets at `col`, `col` + kWarpOctetCols and so on. The whole warp calls it.
template <int kCount>
__device__ __forceinline__ void store_outputs(const Params& params, int row, int col, bool live,
                                              Octet (&sums)[kCount]) {
  const core::Batch& batch = params.batch;
  const int hidden = params.layer.hidden();
  Octet results[kCount] = {};
  if (batch.add && live) load_octets(batch.add, row, col, hidden, results);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    restore_order(sums[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j) results[i][j] += sums[i][j] * batch.scale;
    store_octet(batch.out, row, col + i * kWarpOctetCols, hidden, results[i]);
  }
}

}  // namespace octomoe::cuda::sorted
