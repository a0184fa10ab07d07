// The tiles for BF16 activations. Weights are scaled before their products, if at all, so wgmma
// adds straight to the sums.
#pragma once

#include <type_traits>

#include "cuda/sm90/narrow_tile.cuh"
#include "cuda/sm90/own_scales.cuh"
#include "cuda/sm90/wide_tile.cuh"

namespace octomoe::cuda::sm90 {

/// Both halves are one wgmma, which reads shared memory least for its arithmetic.
struct WideBf16Tile : WideTile {
  using WideTile::WideTile;

  __device__ __forceinline__ void add(const Step& step) {
    auto& all = reinterpret_cast<float (&)[2 * kCount]>(sums);
    pin(all);
    begin_multiplies();
    add_block(all, rows_descriptor(step.stage), descriptor(shared_address(step.stage.bytes)));
    finish_multiplies();
    pin(all);
    step.release();
  }
};

template <int kRows>
struct NarrowBf16Tile : NarrowTile<kRows> {
  using NarrowTile<kRows>::NarrowTile;
  using NarrowTile<kRows>::sums;

  __device__ __forceinline__ void add(const Step& step) {
    pin(sums[0]), pin(sums[1]);
    begin_multiplies();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      add_block(sums[set], this->weights_descriptor(step.stage, set),
                this->rows_descriptor(step.stage));
    }
    finish_multiplies();
    pin(sums[0]), pin(sums[1]);
    step.release();
  }
};

/// A lane decodes 16 bytes of each of four weight rows in a step. It decodes for the
/// next wgmmas while the last ones run.
template <class F, bool kZeros, int kRows>
class DecodingTile : public NarrowTile<kRows> {
  static constexpr Format kFormat = F::kFormat;
  static constexpr Arithmetic kArithmetic{kFormat, false};
  static constexpr int kSlices = kArithmetic.step_cols() / 16;
  static constexpr int kWords = 4;

 public:
  using NarrowTile<kRows>::sums;
  static constexpr bool kDoubled = kArithmetic.doubles_steps() && kRows <= kMaxDoubledRows;

  __device__ __forceinline__ explicit DecodingTile(const Start& start)
      : NarrowTile<kRows>(start), scales_(start, [&](int i) { return tile_row(i); }) {}

  /// `both` is whether the stage has a second step.
  __device__ __forceinline__ void add(const Step& step, bool both = false) {
    alignas(16) std::uint32_t words[kSteps][kOwnRows][kWords];
    Expander<F, kZeros> expanders[kSteps][kOwnRows] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kOwnRows; ++i) {
      load_words(step.stage, i / kOwnRows, tile_row(i % kOwnRows),
                 words[i / kOwnRows][i % kOwnRows]);
    }
    scales_.take(expanders, [&](int own, float factor) { scale_row(own, factor); });

    pin(sums[0]), pin(sums[1]);
    if (kDoubled && both) {
      multiply<kSteps>(step.stage, words, expanders);
    } else {
      multiply<1>(step.stage, words, expanders);
    }
    pin(sums[0]), pin(sums[1]);
    step.release();
  }

  __device__ __forceinline__ void complete() {
#pragma unroll
    for (int own = 0; F::kBits == 4 && own < kOwnRows; ++own) scale_row(own, scales_.rest(own));
  }

 private:
  static constexpr int kSteps = kDoubled ? 2 : 1;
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
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int own = i / 4 * 2 + i % 2;
          a[slice][i / 4][i % 4] = expanders[step][own].pair(
              words[step][own], 2 * (first % kSlices + slice) + i / 2 % 2);
        }
        pin(a[slice][0]), pin(a[slice][1]);
      }
      uint2 rows =
          descriptor(shared_address(stage.bytes) +
                     (kDoubled ? Stage::doubled_panel(first / 4) : Stage::panel(first / 4)));
      rows.x += first % 4 * 2;
      begin_multiplies();
#pragma unroll
      for (int slice = 0; slice < kBatchSlices; ++slice, rows.x += 2) {
        add_slice(sums[0], a[slice][0], rows);
        add_slice(sums[1], a[slice][1], rows);
      }
      if (first + kBatchSlices < kCount * kSlices) finish_multiplies<1>();
    }
    finish_multiplies();
  }

  OwnScales<F, kZeros, kSteps> scales_;
};

/// `kZeros` is whether the weights have zero points of their own.
template <class F, bool kZeros>
struct Bf16Tiles {
  static constexpr Format kFormat = F::kFormat;
  static constexpr bool kA8 = false;
  template <int kRows>
  using Tile = std::conditional_t<
      kFormat == Format::bf16,
      std::conditional_t<kRows == kTileRows, WideBf16Tile, NarrowBf16Tile<kRows>>,
      DecodingTile<F, kZeros, kRows>>;
};

}  // namespace octomoe::cuda::sm90
