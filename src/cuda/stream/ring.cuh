// How both decode GEMMs stream their weights.
//
// A job multiplies two sets of 8 weight rows by the rows of a group. A team of warps shares a job,
// each taking every so many stages, so that together they read long runs of each row.
//
// Each math warp has a ring of stages, which is kept full across the ends of jobs and any barriers.
// With weights of 8 bits or more, their traffic is the limit, and a loader warp of its own does
// that (loader.cuh): one warp that did both could not keep up with an H200's memory. For four bits,
// see own_ring.cuh.
#pragma once

#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "cuda/ring.cuh"
#include "cuda/stream/stage.cuh"

namespace octomoe::cuda::stream {

/// The same weights in the kernels that are built for sm_80. Those run one after the other, and
/// have as many math warps, up to kMathWarps, as the GPU's shared memory has rings for.
template <class Weights>
struct OnSm80 : Weights {
  static constexpr bool kSm80 = true;
};
template <class Weights>
inline constexpr bool kIsSm80 = requires { Weights::kSm80; };

/// A block's threads for each math warp.
template <class Weights>
inline constexpr int kRingThreads = (Weights::kLoadsItself ? 1 : 2) * kWarp;

template <class Weights>
__device__ __forceinline__ int math_warps() {
  return kIsSm80<Weights> ? blockDim.x / kRingThreads<Weights> : Weights::kMathWarps;
}
template <class Weights>
__device__ __forceinline__ int math_threads() {
  return math_warps<Weights>() * kWarp;
}
template <class Weights>
__device__ __forceinline__ int block_threads() {
  return math_warps<Weights>() * kRingThreads<Weights>;
}

/// A team is at most 4 warps. On an H100, 8 helped one layer and hurt another.
inline constexpr int kMaxTeamWarps = 4;

/// What one GEMM streams.
struct Stream {
  const std::uint16_t* activations;  ///< Rows are whole, aligned 16-byte words.
  std::int64_t activation_stride;
  core::Divisor slots_per_row;
  int cols;
  int team_shift;  ///< A team is 2^team_shift warps, each with at least one stage of every job.
  int group_width;
  int depth;  ///< The stages in a ring.
  RowType row_type;
  /// Whether each sum has the wgmma pipeline's bits, for batch_invariant. A team is then one warp,
  /// and each mma takes the 16 columns that a wgmma would.
  bool ordered;

  __device__ int team_warps() const { return 1 << team_shift; }
  __device__ int team_cols() const { return kStageCols << team_shift; }
};

/// The math warp that this warp is, or loads for.
template <class Weights>
__device__ __forceinline__ int math_warp() {
  const int warp = warp_index();
  if (Weights::kLoadsItself) return warp;
  if (!kIsSm80<Weights>) return warp & (Weights::kMathWarps - 1);
  return warp < math_warps<Weights>() ? warp : warp - math_warps<Weights>();
}

/// A warp's team, among the block's.
struct Team {
  int index;
  int count;

  template <class Weights>
  __device__ __forceinline__ static Team of(const Stream& stream) {
    return {math_warp<Weights>() >> stream.team_shift, math_warps<Weights>() >> stream.team_shift};
  }
};

/// On Hopper, moves registers from the loaders to the math warps. The whole block calls it, and it
/// returns true in the loaders.
template <class Weights, int kBlockRegisters>
__device__ __forceinline__ bool split_roles() {
  constexpr int kMoved = Weights::kSpareRegisters;
  if constexpr (kIsSm80<Weights>) {
    return warp_index() >= math_warps<Weights>();
  } else if (warp_index() >= Weights::kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kBlockRegisters - kMoved));
    return true;
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kBlockRegisters + kMoved));
    return false;
  }
}

/// The shared memory for all the rings.
struct Rings {
  std::uint8_t* codes;
  std::uint8_t* sides;  ///< Each stage's scales and activations.
  RingSlot* slots;

  template <class Weights>
  __device__ __forceinline__ void init(const Stream& stream) const {
    if (Weights::kLoadsItself || threadIdx.x >= math_warps<Weights>() * stream.depth) return;
    slots[threadIdx.x].init(2 * kWarp, kWarp);
  }
};

template <class Weights>
constexpr int side_bytes(int group_width) {
  return Weights::kScaleBytes + group_width * kRowBytes;
}

/// A position in one ring.
template <class Weights>
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const Stream& stream, const Rings& rings)
      : stream_(stream),
        rings_(rings),
        first_(math_warp<Weights>() * stream.depth),
        index_(first_) {}

  __device__ __forceinline__ Stage stage() const {
    std::uint8_t* side = rings_.sides + index_ * side_bytes<Weights>(stream_.group_width);
    return {rings_.codes + index_ * Weights::kCodeBytes, side, side + Weights::kScaleBytes};
  }
  __device__ __forceinline__ RingSlot& slot() const { return rings_.slots[index_]; }
  /// Of the laps of the ring so far.
  __device__ __forceinline__ unsigned parity() const { return parity_; }
  /// For the math warp.
  __device__ __forceinline__ void wait() const { slot().template wait<Proxy::generic>(parity_); }
  __device__ __forceinline__ void release() const { slot().release(); }
  __device__ __forceinline__ void advance() {
    if (++index_ == first_ + stream_.depth) index_ = first_, parity_ ^= 1;
  }

 private:
  const Stream& stream_;
  const Rings& rings_;
  int first_;
  int index_;
  unsigned parity_ = 0;
};

/// Where the warp's first stage of each job starts.
__device__ __forceinline__ int first_col(const Stream& stream) {
  return (warp_index() & (stream.team_warps() - 1)) * kStageCols;
}

}  // namespace octomoe::cuda::stream
