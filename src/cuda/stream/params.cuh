// What the two decode kernels are given, and their shared memory.
//
//   gate_up:  h[slot, :] = act(x[token] * gate[e]^T, x[token] * up[e]^T)
//   down:     y[token, :] = sum over the token's slots of w * h[slot] * down[e]^T
//
// Nothing is quantised, so no maximum spans features, tiles can be 16 weight rows, and no sum
// crosses blocks. Each kernel has at most one block on a multiprocessor. On Hopper, with narrow
// groups, the two fit side by side.
#pragma once

#include <type_traits>

#include "cuda/ptx/constant.cuh"
#include "cuda/stream/loader.cuh"
#include "cuda/stream/multiplier.cuh"
#include "cuda/stream/own_ring.cuh"
#include "cuda/stream/routing.cuh"
#include "cuda/stream/weights.cuh"

namespace octomoe::cuda::stream {

inline constexpr int kTileOutputs = 2 * kSetOutputs;

/// For each thread. Together they fill a multiprocessor, and two blocks of gate_up do not fit on
/// one. A step that needs more keeps the two blocks apart, as stages of 16-bit weights do anyway.
/// On sm_80 a block has the multiprocessor to itself.
template <class Weights>
inline constexpr int kGateUpRegisters = kIsSm80<Weights>                             ? 128
                                        : Weights::kLoadsItself                      ? 88
                                        : Weights::Codes::kFormat == Format::fp16    ? 88
                                        : requires { requires Weights::kLargeStep; } ? 80
                                                                                     : 72;
template <class Weights>
inline constexpr int kDownRegisters = kIsSm80<Weights>                             ? 128
                                      : Weights::kLoadsItself                      ? 80
                                      : requires { requires Weights::kLargeStep; } ? 72
                                                                                   : 56;

/// Where a block's arrays start in its shared memory, whose size depends on the batch.
struct SharedLayout {
  int members;
  int expert;
  int slot_expert;
  int count;
  int weights;
  int entries;
  int barriers;
  int sides;
};

struct Shared {
  Groups groups;
  float* weights;  ///< Each slot's routing weight, for down.
  Entry* entries;
  Rings rings;

  __device__ __forceinline__ explicit Shared(const SharedLayout& layout) {
    extern __shared__ __align__(128) std::uint8_t memory[];
    const auto place = [&]<class T>(T*& array, int offset) {
      array = reinterpret_cast<T*>(memory + offset);
    };
    place(groups.members, layout.members);
    place(groups.expert, layout.expert);
    place(groups.slot_expert, layout.slot_expert);
    place(groups.latest, 0);  // The rings are not yet in use.
    place(groups.count, layout.count);
    place(weights, layout.weights);
    place(entries, layout.entries);
    place(rings.codes, 0);
    place(rings.sides, layout.sides);
    place(rings.slots, layout.barriers);
  }
};

struct Params {
  Stream stream;
  SharedLayout layout;
  std::uint16_t* h;  ///< [slots, h_stride], padded with zeros to whole steps.
  int h_stride;
  RowType h_type;      ///< Quartets if all the weights are FP16, and otherwise BF16.
  bool h_interleaved;  ///< Whether each eight columns lie as down's four-bit codes pair them: 0, 4,
                       ///< 1, 5...
  volatile Cue* cues;
  core::Divisor tiles;  ///< Of one matrix.
  core::Divisor blocks;
  int round;  ///< How many tiles down combines at a time.
  core::Batch batch;
  core::Layer layer;
  SourceRuns runs[2];  ///< Of gate and up, or of down. Only four-bit weights have any.

  /// How many of `total` things fall to this block when they are dealt out in turn.
  __device__ int own_share(int total) const {
    return blocks.quotient(total + blocks - 1 - blockIdx.x);
  }
  /// In down, that of the block's tile number `tile`.
  __device__ int first_output(int tile) const {
    return (tile * blocks + blockIdx.x) * kTileOutputs;
  }
};

/// What each of the next two adds gets a kernel of its own. Even where it was only jumped over, it
/// cost the others over a microsecond.
struct RoutingParams : Params {
  RouteParams routing;
};

/// See shared_expert.cuh.
struct SharedExpert {
  const std::uint16_t* h;
  const float* gate_logits;
  float scale;
  int row_bytes;
  core::Matrix down;
  core::Array out;
};

struct SharingParams : Params {
  SharedExpert shared;
};

template <class Weights>
__device__ __forceinline__ void sync_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"r"(math_threads<Weights>()) : "memory");
}

/// From memory, a bias would hold up every warp that waits for the sum.
__device__ __forceinline__ void prefetch_bias(const core::Matrix& matrix, int expert, int row) {
  if (matrix.bias && row < matrix.rows) prefetch_line(matrix.bias.address(expert, row));
}

template <class Weights, class KernelParams>
__device__ __forceinline__ void warm_up(const KernelParams& params) {
  constexpr bool kSkipsRuns = std::is_same_v<KernelParams, Params> && Weights::Codes::kBits != 4;
  warm_up_parameters<sizeof(params) - (kSkipsRuns ? sizeof(params.runs) : 0)>(
      &params, block_threads<Weights>() / kWarp);
}

}  // namespace octomoe::cuda::stream
