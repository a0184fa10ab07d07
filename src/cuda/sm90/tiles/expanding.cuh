// The tile for weights that are decoded to BF16 in registers. A lane expands 16 bytes of each of
// four weight rows in a step, for the next products while the last ones run.
#pragma once

#include <type_traits>

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/tiles/narrow.cuh"
#include "cuda/sm90/tiles/own_scales.cuh"
#include "cuda/sm90/tiles/staged_scales.cuh"

namespace octomoe::cuda::sm90 {

template <class F, bool kZeros>
__host__ __device__ constexpr bool stages_scales(int rows) {
  return F::kBits == 4 && !kZeros && rows <= kMaxStagedRows;
}

template <class F, bool kZeros, int kRows>
class ExpandingTile : public NarrowTile<kRows> {
  static constexpr Format kFormat = F::kFormat;
  static constexpr Arithmetic kArithmetic{kFormat, false};
  static constexpr int kSlices = kArithmetic.step_cols() / 16;
  static constexpr int kWords = 4;
  static constexpr int kSteps = stage_steps(kArithmetic, kRows);
  static constexpr bool kDoubled = kSteps == 2;
  static constexpr bool kStaged = stages_scales<F, kZeros>(kRows);

 public:
  using NarrowTile<kRows>::sums;
  /// It may be a single stage, so it starts reading its scales during the tile before.
  static constexpr bool kStartsEarly = kDoubled && !kStaged;

  __device__ __forceinline__ explicit ExpandingTile(const Start& start)
      : NarrowTile<kRows>(start), scales_(start, [&](int i) { return tile_row(i); }) {}

  __device__ __forceinline__ void add(const Step& step) {
    alignas(16) std::uint32_t words[kSteps][kOwnRows][kWords];
    Expander<F, kZeros> expanders[kSteps][kOwnRows] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kOwnRows; ++i) {
      load_words(step.stage, i / kOwnRows, tile_row(i % kOwnRows),
                 words[i / kOwnRows][i % kOwnRows]);
    }
    scales_.take(step.stage, expanders, [&](int own, float factor) { scale_row(own, factor); });

    if constexpr (kRows == kWarpRows) {
      multiply_alone(step, words, expanders);
    } else {
      pin(sums[0]), pin(sums[1]);
      if (kDoubled && step.has_second) {
        multiply<kSteps>(step.stage, words, expanders);
      } else {
        multiply<1>(step.stage, words, expanders);
      }
      pin(sums[0]), pin(sums[1]);
      step.release();
    }
  }

  __device__ __forceinline__ void complete() {
#pragma unroll
    for (int own = 0; F::kBits == 4 && own < kOwnRows; ++own) scale_row(own, scales_.rest(own));
  }

 private:
  /// Each batch of wgmmas makes four warps wait for each other. Larger ones were no faster.
  static constexpr int kBatchSlices = kDoubled ? 2 : 1;

  __device__ __forceinline__ int tile_row(int i) const { return this->output(i / 2, i % 2 * 2); }

  __device__ __forceinline__ void scale_row(int own, float factor) {
#pragma unroll
    for (int i = 0; i < this->kCount; ++i) {
      if (i / 2 % 2 == own % 2) sums[own / 2][i] *= factor;
    }
  }

  __device__ __forceinline__ static void load_words(const Stage& stage, int step, int row,
                                                    std::uint32_t (&words)[kWords]) {
    const auto* source = reinterpret_cast<const uint4*>(
        stage.bytes + kSteps * Stage::weights({kFormat, false}, row));
    const int word = 4 * step + lane_in_quad();
    *reinterpret_cast<uint4*>(words) = source[kDoubled ? word ^ quad_index() : word];
  }

  /// Both sets' fragments for 16 columns of a step.
  __device__ __forceinline__ static void expand(const std::uint32_t (&words)[kOwnRows][kWords],
                                                const Expander<F, kZeros> (&expanders)[kOwnRows],
                                                int slice, std::uint32_t (&a)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = i / 4 * 2 + i % 2;
      a[i / 4][i % 4] = expanders[own].pair(words[own], 2 * slice + i / 2 % 2);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(
      const Stage& stage, const std::uint32_t (&words)[kSteps][kOwnRows][kWords],
      const Expander<F, kZeros> (&expanders)[kSteps][kOwnRows]) {
#pragma unroll
    for (int first = 0; first < kCount * kSlices; first += kBatchSlices) {
      const int step = first / kSlices;
      std::uint32_t a[kBatchSlices][2][4];
#pragma unroll
      for (int slice = 0; slice < kBatchSlices; ++slice) {
        expand(words[step], expanders[step], first % kSlices + slice, a[slice]);
        pin(a[slice][0]), pin(a[slice][1]);
      }
      uint2 rows =
          descriptor(shared_address(stage.bytes) +
                     (kDoubled ? Stage::doubled_panel(first / 4) : Stage::panel(first / 4)));
      rows.x += first % 4 * 2;
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < kBatchSlices; ++slice, rows.x += 2) {
        add_slice(sums[0], a[slice][0], rows);
        add_slice(sums[1], a[slice][1], rows);
      }
      if (first + kBatchSlices < kCount * kSlices) wgmma_commit_and_wait<1>();
    }
    wgmma_commit_and_wait();
  }

  /// With mma.sync, so that no warp waits for another. From two products a slice, that is slower.
  __device__ __forceinline__ void multiply_alone(
      const Step& step, const std::uint32_t (&words)[kSteps][kOwnRows][kWords],
      const Expander<F, kZeros> (&expanders)[kSteps][kOwnRows]) {
    const unsigned row = lane_index() % 8;
    const unsigned place = row * kPanelBytes + (lane_index() / 8 ^ row) * 16;
    std::uint32_t b[kSteps * kSlices / 2][4];
#pragma unroll
    for (int i = 0; i < kSteps * kSlices / 2; ++i) {
      ldmatrix_x4(b[i], shared_address(step.stage.bytes) + Stage::doubled_panel(i / 2) +
                            (place ^ i % 2 * 64));
    }
#pragma unroll
    for (int slice = 0; slice < kSteps * kSlices; ++slice) {
      if (slice == kSlices && !step.has_second) break;
      std::uint32_t a[2][4];
      expand(words[slice / kSlices], expanders[slice / kSlices], slice % kSlices, a);
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        mma_bf16(sums[set], a[set], b[slice / 2][slice % 2 * 2], b[slice / 2][slice % 2 * 2 + 1]);
      }
    }
    step.release_after(__float_as_uint(sums[0][0]) | __float_as_uint(sums[1][0]));
  }

  std::conditional_t<kStaged, StagedScales<F>, OwnScales<F, kZeros, kSteps>> scales_;
};

}  // namespace octomoe::cuda::sm90
