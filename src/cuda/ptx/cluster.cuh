// Talking to the other block of a cluster of two.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace octomoe::cuda {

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

__device__ __forceinline__ void arrive_at_peer(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(&barrier))
               : "memory");
}

/// Writes the peer's `target`, and counts the bytes on the peer's `landed`.
__device__ __forceinline__ void send_to_peer(int& target, int value, Mbarrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   peer_address(&target)),
               "r"(value), "r"(peer_address(&landed))
               : "memory");
}

/// tma_load into both blocks.
__device__ __forceinline__ void tma_load_multicast(void* target, const CUtensorMap& map, int col,
                                                   int row, int expert, Mbarrier& landed,
                                                   std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(expert), "r"(shared_address(&landed)),
      "h"(std::uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace octomoe::cuda
