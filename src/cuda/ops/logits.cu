// The router's own product, for a few tokens: logits = x * weight^T, in BF16 with FP32 sums.
//
// Latency is the limit, since nothing else of the layer can start before it ends. So the work is
// spread thinly: a block takes 16 tokens and 8 experts, the sides of one mma, and its warps share
// out the columns. Fragments come straight from global memory, 16 bytes to a lane. That permutes
// the columns, but in the same way for both operands. The warps' sums are added in a fixed order.
#include <algorithm>

#include "cuda/ops/ops.h"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {
namespace {

constexpr int kTileTokens = 16;
constexpr int kTileExperts = 8;
constexpr int kTileLogits = kTileTokens * kTileExperts;
constexpr int kWarps = 8;
constexpr int kWordCols = 8;  ///< In 16 bytes.
constexpr int kLoads = 8;     ///< That a lane has in flight for each row.
constexpr int kWarpWords = 4 * kLoads;

/// Each block reads its operands for itself. On an H100 that takes longer than cuBLAS does with
/// more multiply-adds in all than this, or with more of x for one block.
constexpr std::int64_t kMaxProducts = std::int64_t{1} << 26U;
constexpr std::int64_t kMaxTileValues = std::int64_t{1} << 16U;

/// The lane's first word of a row. A row past the end repeats the last, and its sums are dropped.
__device__ __forceinline__ const uint4* first_word(const core::Array& array, int row, int rows) {
  const auto* values = static_cast<const std::uint16_t*>(array.data);
  return reinterpret_cast<const uint4*>(values + min(row, rows - 1) * array.row_stride) +
         lane_in_quad();
}

__global__ void __launch_bounds__(kWarps* kWarp, 2)
    logits_kernel(const __grid_constant__ core::Projection job) {
  __shared__ float2 partial_sums[kWarps][kTileLogits / 2];
  const int expert_tiles = core::ceil_div(job.experts, kTileExperts);
  const int first_token = static_cast<int>(blockIdx.x) / expert_tiles * kTileTokens;
  const int first_expert = static_cast<int>(blockIdx.x) % expert_tiles * kTileExperts;
  const int warp = warp_index();

  constexpr int kLineCols = kLineBytes / sizeof(std::uint16_t);
  if (const int expert = first_expert + threadIdx.x % kTileExperts; expert < job.experts) {
    for (int col = threadIdx.x / kTileExperts * kLineCols; col < job.hidden;
         col += kWarps * kWarp / kTileExperts * kLineCols) {
      prefetch_line(job.weight.address(expert, col));
    }
  }
  pdl_wait_and_trigger();

  const uint4* weight_row = first_word(job.weight, first_expert + quad_index(), job.experts);
  const uint4* upper_row = first_word(job.x, first_token + quad_index(), job.tokens);
  const uint4* lower_row = first_word(job.x, first_token + quad_index() + 8, job.tokens);
  const int words = job.hidden / kWordCols;
  float sums[4] = {};
#pragma unroll 1
  for (int first = warp * kWarpWords; first < words; first += kWarps * kWarpWords) {
    uint4 upper[kLoads] = {};
    uint4 lower[kLoads] = {};
    uint4 weights[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int word = first + 4 * i;
      if (word + lane_in_quad() >= words) continue;
      weights[i] = weight_row[word], upper[i] = upper_row[word], lower[i] = lower_row[word];
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      mma_bf16(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, weights[i].x, weights[i].y);
      mma_bf16(sums, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, weights[i].z, weights[i].w);
    }
  }
  partial_sums[warp][lane_index()] = {sums[0], sums[1]};
  partial_sums[warp][kWarp + lane_index()] = {sums[2], sums[3]};
  __syncthreads();  // Every warp's sums are there, as [token][expert].

  const int token = first_token + static_cast<int>(threadIdx.x) / kTileExperts;
  const int expert = first_expert + static_cast<int>(threadIdx.x) % kTileExperts;
  if (threadIdx.x >= kTileLogits || token >= job.tokens || expert >= job.experts) return;
  float logit = 0;
#pragma unroll
  for (const auto& part : partial_sums) logit += reinterpret_cast<const float*>(part)[threadIdx.x];
  job.logits.set(token, expert, logit);
}

bool has_whole_words(const core::Array& array) {
  return array.dtype == DType::bf16 && array.col_stride == 1 && array.is_aligned(sizeof(uint4));
}

}  // namespace

bool try_project(const Queue& queue, const core::Projection& job) {
  if (!has_whole_words(job.x) || !has_whole_words(job.weight) || job.hidden % kWordCols != 0 ||
      std::int64_t{job.tokens} * job.experts * job.hidden > kMaxProducts ||
      std::int64_t{std::min(job.tokens, kTileTokens)} * job.hidden > kMaxTileValues) {
    return false;
  }
  const int tiles =
      core::ceil_div(job.tokens, kTileTokens) * core::ceil_div(job.experts, kTileExperts);
  queue.launch_with_pdl(logits_kernel, {tiles, kWarps * kWarp}, job);
  return true;
}

}  // namespace octomoe::cuda
