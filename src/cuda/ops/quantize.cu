// Converting weights to and from their formats. Both run once, at loading, so they are plain.
#include "cuda/ops/ops.h"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 8;

/// One warp takes one scale block.
__global__ void __launch_bounds__(kThreads, 1)
    quantize_kernel(const __grid_constant__ core::Quantization job) {
  constexpr int kWarps = kThreads / kWarp;
  for (std::int64_t index = blockIdx.x * kWarps + warp_index(); index < job.blocks();
       index += gridDim.x * kWarps) {
    job.quantize_block(index, {.col = lane_index(), .cols = kWarp},
                       [](float own) { return max_over_lanes<kWarp>(own); });
  }
}

/// One thread takes one scale block, so that the search's sums run in the CPU's order.
__global__ void __launch_bounds__(kThreads, 1)
    quantize_search_kernel(const __grid_constant__ core::Quantization job) {
  for (std::int64_t index = blockIdx.x * kThreads + threadIdx.x; index < job.blocks();
       index += gridDim.x * kThreads) {
    job.quantize_block<true>(index, {}, [](float own) { return own; });
  }
}

/// All the warps of a thread block take one scale block, a row each at a time.
__global__ void __launch_bounds__(kWarp* kWarp, 1)
    quantize_large_kernel(const __grid_constant__ core::Quantization job) {
  __shared__ float largest[kWarp];
  const int warp = warp_index();
  const auto merge = [&](float own) {
    own = max_over_lanes<kWarp>(own);
    __syncthreads();  // The last numbers have been read.
    if (lane_index() == 0) largest[warp] = own;
    __syncthreads();  // These are complete.
    return max_over_lanes<kWarp>(largest[lane_index()]);
  };
  for (std::int64_t index = blockIdx.x; index < job.blocks(); index += gridDim.x) {
    job.quantize_block(index, {warp, kWarp, lane_index(), kWarp}, merge);
  }
}

struct Dequantization {
  core::Matrix matrix;
  int experts;
  float* out;
};

/// One warp takes one row.
__global__ void __launch_bounds__(kThreads, 1)
    dequantize_kernel(const __grid_constant__ Dequantization job) {
  const core::Matrix& matrix = job.matrix;
  for_each_by_warp(job.experts * matrix.rows, [&](int index) {
#pragma unroll 1
    for (int col = lane_index(); col < matrix.cols; col += kWarp) {
      job.out[std::int64_t{index} * matrix.cols + col] =
          matrix.value(index / matrix.rows, index % matrix.rows, col);
    }
  });
}

}  // namespace

void quantize(const Queue& queue, const core::Quantization& job) {
  if (job.searches) {
    queue.launch(quantize_search_kernel, {queue.sms() * kBlocksPerSm, kThreads}, job);
  } else if (job.has_large_blocks()) {
    queue.launch(quantize_large_kernel, {queue.sms(), kWarp * kWarp}, job);
  } else {
    queue.launch(quantize_kernel, {queue.sms() * kBlocksPerSm, kThreads}, job);
  }
}

void dequantize(const Queue& queue, const core::Matrix& matrix, int experts, float* out) {
  queue.launch(dequantize_kernel, {queue.sms() * kBlocksPerSm, kThreads},
               Dequantization{matrix, experts, out});
}

}  // namespace octomoe::cuda
