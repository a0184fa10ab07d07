// A ring of stages in shared memory, between warps that load and warps that multiply.
//
//   producer   acquire -> copy -> commit
//   consumer                      wait -> read -> release
//
// TMA and wgmma reach shared memory through the async proxy, and all else, cp.async included,
// through the generic one. A barrier does not order accesses across the two, so the fences are
// here.
#pragma once

#include "cuda/ptx/ptxas.cuh"
#include "cuda/ptx/tma.cuh"

namespace octomoe::cuda {

enum class Proxy : std::uint8_t { generic, async };

/// One stage's barriers. `lap` is the parity of the times that the caller has gone round the ring.
class RingSlot {
 public:
  /// Those are how many commits and releases there are in each lap. Each lane counts.
  __device__ __forceinline__ void init(int commits, int releases) {
    full_.init(commits);
    empty_.init(releases);
  }

  /// Waits until the stage may be overwritten through that proxy.
  template <Proxy kWriter>
  __device__ __forceinline__ void acquire(unsigned lap) {
    empty_.wait(lap ^ 1);
    if (kWriter == Proxy::async) fence_proxy_async_shared();
  }
  /// For this thread's ordinary stores.
  __device__ __forceinline__ void commit() { full_.arrive(); }
  __device__ __forceinline__ void commit_as_warp() { full_.arrive_as_warp(); }
  /// For this thread's cp.async copies so far.
  __device__ __forceinline__ void commit_cp_async() { full_.arrive_after_cp_async(); }
  /// For TMA copies of that many bytes, which are to signal landed().
  __device__ __forceinline__ void commit_tma(int bytes) { full_.arrive_expect_tx(bytes); }
  __device__ __forceinline__ Mbarrier& landed() { return full_; }

  /// Waits until the stage may be read through that proxy.
  template <Proxy kReader>
  __device__ __forceinline__ void wait(unsigned lap) {
    full_.wait(lap);
    if (kReader == Proxy::async) fence_proxy_async_shared();
  }
  /// The whole warp calls it.
  __device__ __forceinline__ void release() { empty_.arrive_as_warp(); }
  /// An arrival does not wait for earlier reads, and TMA overtakes them when it only fills in
  /// zeros. This waits for a value made from them.
  __device__ __forceinline__ void release_after(unsigned value) {
    this[value & opaque_zero()].release();
  }

 private:
  Mbarrier full_;
  Mbarrier empty_;
};

/// A position in a ring of `kSize` buffers.
template <unsigned kSize>
struct Ring {
  unsigned count = 0;
  unsigned used = kSize;  ///< It skips the other buffers.

  __device__ __forceinline__ unsigned index() const { return count % kSize; }
  /// The parity to wait for until this buffer has been filled.
  __device__ __forceinline__ unsigned filled() const { return count / kSize % 2; }
  /// The parity to wait for until its previous contents have been used.
  __device__ __forceinline__ unsigned emptied() const { return filled() ^ 1; }
  __device__ __forceinline__ void advance() { count += index() + 1 == used ? kSize + 1 - used : 1; }
};

}  // namespace octomoe::cuda
