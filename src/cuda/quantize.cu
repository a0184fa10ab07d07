// Converting weights to and from FP8. Both run once, at loading, so they are plain.
#include "cuda/kernels.h"
#include "cuda/warp.cuh"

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
    const core::Quantization::Block block = job.block(index);
    const auto for_each_element = [&](auto visit) {
      for (int row = block.rows.begin; row < block.rows.end; ++row) {
        for (int col = block.cols.begin + lane_index(); col < block.cols.end; col += kWarp) {
          visit(row, col);
        }
      }
    };
    float largest = 0;
    for_each_element(
        [&](int row, int col) { largest = fmaxf(largest, job.magnitude(block.expert, row, col)); });
    const float scale = core::fp8_scale(max_over_lanes<kWarp>(largest));
    if (lane_index() == 0) job.set_scale(block, scale);
    for_each_element([&](int row, int col) { job.set_code(block.expert, row, col, scale); });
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
    for (int col = lane_index(); col < matrix.cols; col += kWarp) {
      job.out[std::int64_t{index} * matrix.cols + col] =
          matrix.value(index / matrix.rows, index % matrix.rows, col);
    }
  });
}

}  // namespace

void quantize(const Queue& queue, const core::Quantization& job) {
  queue.launch_in_order(quantize_kernel, {queue.sms() * kBlocksPerSm, kThreads}, job);
}

void dequantize(const Queue& queue, const core::Matrix& matrix, int experts, float* out) {
  queue.launch_in_order(dequantize_kernel, {queue.sms() * kBlocksPerSm, kThreads},
                        Dequantization{matrix, experts, out});
}

}  // namespace octomoe::cuda
