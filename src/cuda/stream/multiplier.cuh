// The math warps of both decode GEMMs, on mma.sync.
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/stream/ring.cuh"

namespace octomoe::cuda::stream {

/// One warp's sums for one slot: for each row of a set, those of the two sets.
using Entry = float2[kSetOutputs];

/// A lane's part of a job's result: its quad's row of each set, in two columns.
struct Sums {
  float values[4] = {};

  __device__ __forceinline__ void scale(int set, float factor) {
    values[2 * set] *= factor, values[2 * set + 1] *= factor;
  }
  __device__ __forceinline__ static int column(int i) { return 2 * lane_in_quad() + i; }
  __device__ __forceinline__ void store(int i, Entry& entry) const {
    entry[quad_index()] = make_float2(values[i], values[i + 2]);
  }
};

/// TF32 holds FP16 weights and every type of row exactly.
template <class Step>
__device__ __forceinline__ void add_fp16_step(Sums& sums, const Step& weights, const RowStep& rows,
                                              RowType type) {
  float products[4] = {};
  const auto add_pair = [&](int index, float low, float high) {
    const float2 first = unpack_pair(weights.pair(0, index), DType::fp16);
    const float2 second = unpack_pair(weights.pair(1, index), DType::fp16);
    mma_tf32(products,
             {__float_as_uint(first.x), __float_as_uint(second.x), __float_as_uint(first.y),
              __float_as_uint(second.y)},
             __float_as_uint(low), __float_as_uint(high));
  };
#pragma unroll
  for (int index = 0; index < kLanePairs; index += 2) {
    const float4 values = rows.values(index, type);
    add_pair(index, values.x, values.y);
    add_pair(index + 1, values.z, values.w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums.values[i] += products[i];
}

template <bool kInterleaves, class Step>
__device__ __forceinline__ void add_products(float (&sums)[4], const Step& weights,
                                             const RowStep& rows) {
#pragma unroll
  for (int index = 0; index < kLanePairs; index += 2) {
    std::uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = weights.pair(i % 2, index + i / 2);
    mma_bf16(sums, a, pair_as_coded<kInterleaves>(rows.pairs, index),
             pair_as_coded<kInterleaves>(rows.pairs, index + 1));
  }
}

template <class Weights, bool kInterleaves>
__device__ __forceinline__ void add_step(Sums& sums, const typename Weights::Step& weights,
                                         const RowStep& rows, RowType type) {
  if constexpr (Weights::Codes::kFormat == Format::fp16) {
    add_fp16_step(sums, weights, rows, type);
  } else if constexpr (Weights::kScalesSteps) {
    float products[4] = {};
    add_products<kInterleaves>(products, weights, rows);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.values[i] += weights.scale(i / 2) * products[i];
  } else {
    add_products<kInterleaves>(sums.values, weights, rows);
  }
}

/// A math warp. `kPermuted` is whether the activations are already in the order of the codes, and
/// `Ring` is a Cursor or an OwnRing.
template <class Weights, bool kPermuted, class Ring>
class Multiplier {
  using Codes = Weights::Codes;
  static constexpr bool kInterleaves = Codes::kBits == 4 && !kPermuted;

  /// Refilling a stage with zero points leaves no registers for the second step.
  static constexpr bool kReleasesLate = requires { requires Weights::kZeros; };

 public:
  /// Each job's two sets are from those matrices.
  __device__ __forceinline__ Multiplier(const Stream& stream, Ring& ring, Source first,
                                        Source second)
      : stream_(stream),
        ring_(ring),
        first_(first),
        second_(second),
        reader_(Job{{first, second}, 0, {}}) {}

  /// Runs the warp's share of the next job.
  __device__ __forceinline__ Sums multiply(int expert, int first_row, int second_row) {
    const Job job{{first_, second_}, expert, {first_row, second_row}};
    reader_.start(job);
    const auto global_scale = [&](int set) {
      return HasGlobalScale<Codes> ? job.sources[set].matrix.global_scale_at(job.expert) : 1;
    };
    const float2 global = {global_scale(0), global_scale(1)};
    constexpr LaneCols kCols = Weights::kLaneCols;
    const unsigned row = RowStep::start(kCols, stream_.group_width);
    Sums sums;
    int col = first_col(stream_);
#pragma unroll 1
    do {
      const Stage stage = ring_.stage();
      ring_.wait();
      const typename Weights::Factors factors(
          reader_, first_.matrix, stage, col,
          [&](int set, float factor) { sums.scale(set, factor); });
      add_step<Weights, kInterleaves>(sums, {factors, stage, 0}, {stage.rows, kCols, row, 0},
                                      stream_.row_type);
      const typename Weights::Step weights(factors, stage, 1);
      const RowStep rows(stage.rows, kCols, row, 1);
      if (!kReleasesLate) ring_.release();
      if (Codes::kBits != 4 || col + kStepCols < stream_.cols) {
        add_step<Weights, kInterleaves>(sums, weights, rows, stream_.row_type);
      }
      if (kReleasesLate) ring_.release();
      ring_.advance();
      col += stream_.team_cols();
    } while (col < stream_.cols);
    sums.scale(0, reader_.rest(0) * global.x);
    sums.scale(1, reader_.rest(1) * global.y);
    return sums;
  }

 private:
  const Stream& stream_;
  Ring& ring_;
  Source first_;
  Source second_;
  Weights::Reader reader_;
};

}  // namespace octomoe::cuda::stream
