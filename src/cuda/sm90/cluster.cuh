// Talking to the other block of a cluster of two.
#pragma once

#include "cuda/async.cuh"

namespace octomoe::cuda::sm90 {

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// Waits for all the cluster's threads that have not exited. It orders no memory.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// The same place in the other block's shared memory.
__device__ __forceinline__ std::uint32_t peer_address(const void* pointer) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(cluster_rank() ^ 1));
  return address;
}

__device__ __forceinline__ void arrive_at_peer(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(&barrier))
               : "memory");
}

/// Writes the peer's `target`, and counts the bytes on the peer's `landed`.
__device__ __forceinline__ void send_to_peer(int& target, int value, Barrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   peer_address(&target)),
               "r"(value), "r"(peer_address(&landed))
               : "memory");
}

/// copy_box into both blocks.
__device__ __forceinline__ void multicast_box(void* target, const CUtensorMap& map, int col,
                                              int row, int expert, Barrier& landed,
                                              std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(expert), "r"(shared_address(&landed)),
      "h"(std::uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace octomoe::cuda::sm90
