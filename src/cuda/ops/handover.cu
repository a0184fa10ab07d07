// The two kernels of core/handover.h. Trips over the bus are the limit, at about a microsecond
// each.
//
// Waiting in a kernel, and not with cuStreamWaitValue, lets the wait end by itself if the host has
// died, and makes one launch of the wait and the sum.
#include "cuda/ops/ops.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/system.cuh"

namespace octomoe::cuda {
namespace {

constexpr int kPostThreads = 1024;
constexpr int kCollectThreads = 256;
constexpr int kMostCollectBlocks = 64;

/// After this long, the waiting thread rests between its polls.
constexpr std::int64_t kEagerNs = 2'000'000;

template <class Word>
__device__ __forceinline__ void copy_rows(const core::Post& job, int first, int rows) {
  const int row_words = job.row_bytes() / sizeof(Word);
  for (std::int64_t at = threadIdx.x; at < std::int64_t{rows} * row_words; at += kPostThreads) {
    const int row = first + static_cast<int>(at / row_words);
    reinterpret_cast<Word*>(job.x)[std::int64_t{first} * row_words + at] =
        static_cast<const Word*>(job.batch.x.values.address(row))[at % row_words];
  }
}

struct PostParams {
  core::Post job;
  bool is_aligned;
};

/// A part is a run of tokens.
__global__ void __launch_bounds__(kPostThreads)
    post_kernel(const __grid_constant__ PostParams params) {
  const core::Post& job = params.job;
  const int top_k = job.batch.top_k;
  const int each = core::ceil_div(job.batch.tokens, job.parts);
  // The last warps take the small arrays, so that for one token no load waits for another.
  const int backwards = kPostThreads - 1 - threadIdx.x;
  pdl_wait_and_trigger();
  if (blockIdx.x == 0 && threadIdx.x == 0) job.signals->answer = core::Answer::none;
  for (int part = blockIdx.x; part < job.parts; part += gridDim.x) {
    const int first = min(part * each, job.batch.tokens);
    const int rows = min(each, job.batch.tokens - first);
    for (int at = backwards; at < rows * top_k; at += kPostThreads) {
      job.copy_slot(first * top_k + at);
    }
    const int blocks = job.scale_blocks();
    for (std::int64_t at = backwards; at < std::int64_t{rows} * blocks; at += kPostThreads) {
      job.copy_scale(first + static_cast<int>(at / blocks), static_cast<int>(at % blocks));
    }
    if (params.is_aligned) {
      copy_rows<uint4>(job, first, rows);
    } else {
      copy_rows<std::byte>(job, first, rows);
    }
    __syncthreads();  // The release then covers every thread's stores.
    if (threadIdx.x == 0) store_release_sys(&job.signals->requests[part], job.request);
  }
}

__device__ __forceinline__ core::Answer await_answer(const core::Collect& job) {
  const std::int64_t start = global_timer_ns();
  while (true) {
    const std::int64_t waited = global_timer_ns() - start;
    const auto answer = static_cast<core::Answer>(load_acquire_sys(&job.signals->answer));
    if (answer != core::Answer::none) return answer;
    if (waited > job.patience_ns) return core::Answer::failed;
    if (waited > kEagerNs) __nanosleep(4000);
  }
}

__global__ void __launch_bounds__(kCollectThreads)
    collect_kernel(const __grid_constant__ core::Collect job) {
  static_assert(core::Collect::kRun == 4);
  __shared__ core::Answer answer;
  pdl_wait_and_trigger();
  if (threadIdx.x == 0) answer = await_answer(job);
  __syncthreads();  // No thread reads the sums before the answer.
  if (answer == core::Answer::failed) __trap();
  const int row_runs = job.row_runs();
  const std::int64_t runs = std::int64_t{job.batch.out_rows()} * row_runs;
  for (std::int64_t at = blockIdx.x * kCollectThreads + threadIdx.x; at < runs;
       at += gridDim.x * kCollectThreads) {
    float4 sums{};
    if (answer == core::Answer::sums) sums = __ldcv(reinterpret_cast<const float4*>(job.sums) + at);
    const int row = static_cast<int>(at / row_runs);
    const int col = static_cast<int>(at % row_runs) * 4;
    const float4 base = {job.base_at(row, col), job.base_at(row, col + 1),
                         job.base_at(row, col + 2), job.base_at(row, col + 3)};
    job.write(row, col, base.x + sums.x);
    job.write(row, col + 1, base.y + sums.y);
    job.write(row, col + 2, base.z + sums.z);
    job.write(row, col + 3, base.w + sums.w);
  }
}

}  // namespace

void post(const Queue& queue, const core::Post& job) {
  constexpr int kWord = sizeof(uint4);
  const bool is_aligned = job.batch.x.values.is_aligned(kWord) && job.row_bytes() % kWord == 0;
  queue.launch_with_pdl(post_kernel, {job.parts, kPostThreads}, PostParams{job, is_aligned});
}

void collect(const Queue& queue, const core::Collect& job) {
  const std::int64_t runs = std::int64_t{job.batch.out_rows()} * job.row_runs();
  const std::int64_t blocks = core::ceil_div<std::int64_t>(runs, kCollectThreads);
  queue.launch_with_pdl(collect_kernel,
                        {std::min<std::int64_t>(blocks, kMostCollectBlocks), kCollectThreads}, job);
}

}  // namespace octomoe::cuda
