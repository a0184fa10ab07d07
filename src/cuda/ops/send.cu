// Copies to pinned host memory. For a few tokens one launch costs far less than a copy of each
// tensor through the driver. Each run has blocks of its own, so that none waits for another's
// loads.
#include "cuda/ops/ops.h"

namespace octomoe::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kMostRunBlocks = 32;

template <class Word>
__device__ __forceinline__ void copy_words(const core::Copies::Run& run, int block, int blocks) {
  const std::int64_t words = run.bytes / sizeof(Word);
  for (std::int64_t at = block * kThreads + threadIdx.x; at < words; at += blocks * kThreads) {
    reinterpret_cast<Word*>(run.target)[at] = reinterpret_cast<const Word*>(run.source)[at];
  }
}

__global__ void __launch_bounds__(kThreads)
    send_kernel(const __grid_constant__ core::Copies copies) {
  const core::Copies::Run& run = copies.runs[blockIdx.x % copies.count];
  const int block = blockIdx.x / copies.count;
  const int blocks = gridDim.x / copies.count;
  const std::uintptr_t edges = reinterpret_cast<std::uintptr_t>(run.source) |
                               reinterpret_cast<std::uintptr_t>(run.target) | run.bytes;
  if (edges % sizeof(uint4) == 0) {
    copy_words<uint4>(run, block, blocks);
  } else {
    copy_words<std::byte>(run, block, blocks);
  }
}

}  // namespace

void send(const Queue& queue, const core::Copies& copies) {
  const std::int64_t bytes = std::ranges::max(copies.runs, {}, &core::Copies::Run::bytes).bytes;
  const auto blocks = std::min<std::int64_t>(
      core::ceil_div<std::int64_t>(bytes, kThreads * sizeof(uint4)), kMostRunBlocks);
  queue.launch(send_kernel, {blocks * copies.count, kThreads}, copies);
}

}  // namespace octomoe::cuda
