// A kernel that only reads, to measure the floor. Each block takes 32 KiB, all in flight at once.
#include "cuda/ops/ops.h"

namespace octomoe::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;

struct Buffer {
  const uint4* words;
  std::int64_t count;
};

__global__ void __launch_bounds__(kThreads) read_kernel(const __grid_constant__ Buffer buffer) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kThreads * kLoads + threadIdx.x;
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint4 word = __ldg(buffer.words + min(first + i * kThreads, buffer.count - 1));
    bits ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  // Depends on every load, so that none is optimised away, and has no effect on memory.
  if (bits == 0x9E3779B9U) __nanosleep(1);
}

}  // namespace

void read_probe(const Queue& queue, const std::byte* data, std::size_t bytes) {
  const Buffer buffer{reinterpret_cast<const uint4*>(data),
                      static_cast<std::int64_t>(bytes / sizeof(uint4))};
  queue.launch(read_kernel,
               {core::ceil_div<std::int64_t>(buffer.count, kThreads * kLoads), kThreads}, buffer);
}

}  // namespace octomoe::cuda
