// Grouping a small batch's slots by expert. Every block does it for itself and gets the same
// groups, which saves a sorting kernel. No weight can be fetched before this ends, so it is short.
#pragma once

#include <cstdint>

#include "core/batch.h"
#include "core/layer.h"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda::stream {

/// A group is some slots of one expert: at most the columns of one mma.
inline constexpr int kMaxGroupSlots = 8;

struct alignas(16) GroupSlots {
  std::int16_t slot[kMaxGroupSlots];  ///< -1 in the columns that the group leaves empty.
};

/// Arrays in shared memory, with room for a group for each slot.
struct Groups {
  GroupSlots* members;
  std::int16_t* expert;
  std::int16_t* slot_expert;  ///< Local, or -1 for a slot that is skipped.
  /// For each expert, where its last slot went, as group * kMaxGroupSlots + column. It is scratch.
  std::uint16_t* latest;
  int* count;

  /// The whole block calls this before find(). It reads no input, so it need not wait for any.
  __device__ __forceinline__ void reset(int experts) const {
    // As if each expert had just filled a group, so that its first slot opens one.
#pragma unroll 1
    for (int index = threadIdx.x; index < experts; index += blockDim.x)
      latest[index] = kMaxGroupSlots - 1;
  }

  /// The whole block calls this, with every slot's expert in `batch`.
  __device__ __forceinline__ void read_ids(const core::Subset& subset,
                                           const core::Batch& batch) const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < batch.slots(); slot += blockDim.x) {
      const int token = batch.top_k.quotient(slot);
      const std::int64_t id = batch.ids.int_at(token, batch.top_k.remainder(slot));
      assign(slot, token < batch.live() ? subset.local(id) : -1);
    }
  }

  __device__ __forceinline__ void assign(int slot, int local) const {
    members[slot] = {{-1, -1, -1, -1, -1, -1, -1, -1}};
    slot_expert[slot] = static_cast<std::int16_t>(local);
  }

  /// The whole block calls this, once it has assigned each slot. A group gets at most `width`
  /// slots, a power of two.
  __device__ __forceinline__ void find(int slots, int width) const {
    __syncthreads();
    if (threadIdx.x < kWarp) place_slots(slots, width);
    __syncthreads();
  }

 private:
  __device__ __forceinline__ void place_slots(int slots, int width) const {
    const unsigned below = lanes_below();
    int opened = 0;
#pragma unroll 1
    for (int first = 0; first < slots; first += kWarp) {
      const int slot = first + lane_index();
      const int local = slot < slots ? slot_expert[slot] : -1;
      const unsigned peers = __match_any_sync(kAllLanes, local);
      const unsigned before = latest[max(local, 0)];
      const unsigned col = (before + 1 + __popc(peers & below)) & (width - 1);
      const unsigned openers = __ballot_sync(kAllLanes, local >= 0 && col == 0);
      __syncwarp();  // Everyone has read `latest`.
      if (local >= 0) {
        // The slot joins the last group that its expert opened at or before it.
        const unsigned own = openers & peers & (2 * below + 1);
        const int group =
            own == 0 ? before / kMaxGroupSlots : opened + __popc(openers << __clz(own)) - 1;
        members[group].slot[col] = static_cast<std::int16_t>(slot);
        if (col == 0) expert[group] = static_cast<std::int16_t>(local);
        if (peers >> lane_index() == 1) latest[local] = group * kMaxGroupSlots + col;
      }
      opened += __popc(openers);
      __syncwarp();
    }
    if (threadIdx.x == 0) *count = opened;
  }
};

}  // namespace octomoe::cuda::stream
