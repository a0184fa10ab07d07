// A shared expert's down projection, in the down kernel. Its h is ready before gate_up starts (see
// ops/logits.cu), so the math warps do this while they would wait for the routed experts' h. A
// block takes its own tiles of outputs, and so can read the results back as the batch's `add`.
#pragma once

#include "cuda/ops/dense.cuh"
#include "cuda/stream/params.cuh"

namespace octomoe::cuda::stream {

template <class Weights, class F>
__device__ __forceinline__ void multiply_shared_tile(const SharingParams& params, Entry* entries,
                                                     int first_token, int first_output) {
  const core::Matrix& down = params.shared.down;
  const int tokens = params.batch.tokens - first_token;
  const int warp = math_warp<Weights>();
  const auto row = [&](int set) {
    const int index = min(first_output + set * kSetOutputs + quad_index(), down.rows - 1);
    return DenseRow{down.row(0, index), &down, index};
  };
  DenseTile<F, 2, 1, F::kBits == 16 ? 3 : F::kBits == 8 ? 2 : 1> tile;
  tile.multiply({row(0), row(1)},
                {params.shared.h + (first_token + min(quad_index(), tokens - 1)) * down.cols},
                down.cols, warp, Weights::kMathWarps);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (Sums::column(i) >= tokens) continue;
    entries[Sums::column(i) * Weights::kMathWarps + warp][quad_index()] =
        make_float2(tile.sum(0, 0, i), tile.sum(1, 0, i));
  }
}

/// All the math warps call it. It uses an entry for each warp and each of up to eight tokens.
template <class Weights>
__device__ __forceinline__ void run_shared_expert(const SharingParams& params, Entry* entries) {
  using Own = Weights::Codes;
  const SharedExpert& shared = params.shared;
  const core::Matrix& down = shared.down;
  const int own_tiles = params.own_share(params.tiles);
  constexpr int kRowThreads = Weights::kMathWarps * kWarp / kTileOutputs;
#pragma unroll 1
  for (int tile = 0; tile < own_tiles; ++tile) {
    const int row = min(params.first_output(tile) + threadIdx.x / kRowThreads, down.rows - 1);
    prefetch_row(down.row(0, row), shared.row_bytes, threadIdx.x % kRowThreads, kRowThreads);
  }
  const int groups = core::ceil_div(params.batch.tokens, kMaxGroupSlots);
#pragma unroll 1
  for (int job = 0; job < own_tiles * groups; ++job) {
    const int first_token = job % groups * kMaxGroupSlots;
    const int first_output = params.first_output(job / groups);
    if (down.format == Format::bf16) {
      multiply_shared_tile<Weights, core::Bf16>(params, entries, first_token, first_output);
    } else if (down.format == Format::fp8 || Own::kBits == 16 || Own::kFormat == Format::fp8) {
      multiply_shared_tile<Weights, core::Fp8>(params, entries, first_token, first_output);
    } else if constexpr (Own::kBits < 16) {
      multiply_shared_tile<Weights, Own>(params, entries, first_token, first_output);
    }
    sync_math_warps<Weights>();  // The entries are complete.
    const int column = threadIdx.x / kTileOutputs;
    const int token = first_token + column;
    const int output = first_output + threadIdx.x % kTileOutputs;
    if (column < kMaxGroupSlots && token < params.batch.tokens && output < down.rows) {
      const float* terms = &entries[column * Weights::kMathWarps][threadIdx.x % kSetOutputs].x +
                           threadIdx.x / kSetOutputs % 2;
      float sum = down.bias_at(0, output);
#pragma unroll
      for (int warp = 0; warp < Weights::kMathWarps; ++warp) sum += terms[warp * kTileOutputs];
      if (shared.gate_logits) sum = core::times_sigmoid(sum, shared.gate_logits[token]);
      shared.out.set(token, output, sum * shared.scale);
    }
    sync_math_warps<Weights>();  // They are free again.
  }
}

}  // namespace octomoe::cuda::stream
