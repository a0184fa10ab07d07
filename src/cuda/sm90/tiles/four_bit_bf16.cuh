// The tile for four-bit weights and BF16 activations. A lane expands and scales the weights for the
// next products while the last ones run, and wgmma adds straight to the sums. Up to about 48 rows,
// the expansion's instructions are the limit, and then the tensor cores.
#pragma once

#include <utility>

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/tiles/four_bit.cuh"

namespace octomoe::cuda::sm90 {

template <class Tiles, int kRows>
class FourBitBf16Tile : public FourBitTile<Tiles, kRows> {
  using Base = FourBitTile<Tiles, kRows>;
  using F = Tiles::Codes;
  using Converter = ScaleConverter<F, kOwnRows>;
  /// Those that are expanded in one go. A taller tile takes the steps of a stage one by one.
  static constexpr int kSteps = Base::kAlwaysDoubled ? 2 : 1;
  static constexpr int kSlices = kStepCols / 16;

  struct Weights {
    typename Base::Words words[kSteps * kOwnRows];
    Expander<F, Tiles::kZeros> expanders[kSteps * kOwnRows];

    /// Both sets' fragments for 16 columns of the stage.
    __device__ __forceinline__ void expand(int slice, std::uint32_t (&a)[2][4]) const {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = slice / kSlices * kOwnRows + i / 4 * 2 + i % 2;
        a[i / 4][i % 4] = expanders[at].pair(words[at], slice % kSlices * 2 + i / 2 % 2);
      }
    }
  };

 public:
  using Base::sums;

  using Base::Base;

  __device__ __forceinline__ void add(const Step& step) {
    if constexpr (kRows == 8) {
      multiply_alone(step, read(step, 0));
    } else {
      const int count = kSteps == 1 && this->stage_steps() == 2 && step.has_second ? 2 : 1;
#pragma unroll 1
      for (int first = 0; first < count; ++first) multiply(step, first, read(step, first));
      step.slot.release();
    }
  }

  __device__ __forceinline__ void complete() {
    float factors[kOwnRows];
    bool any = HasGlobalScale<F>;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      factors[own] =
          converter_.rest(own) * (HasGlobalScale<F> ? this->item_->global_scales[own / 2] : 1);
      any |= factors[own] != 1;
    }
    if (!any) return;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) this->scale_row(own, factors[own]);
  }

 private:
  /// Each batch of wgmmas makes four warps wait for each other.
  static constexpr int kBatchSlices = kRows <= 32 ? 4 : kRows <= 64 ? 2 : 1;

  /// From that step of the stage on.
  __device__ __forceinline__ Weights read(const Step& step, int first) {
    std::uint32_t scales[kSteps * kOwnRows];

    this->scales_.template read<Converter>(step.stage.bytes, step.index, first, scales);
    Weights weights;
#pragma unroll
    for (int i = 0; i < kSteps * kOwnRows; ++i)
      this->load_words(step.stage, first + i / kOwnRows, i % kOwnRows, weights.words[i]);
    converter_.convert(scales, [&](int own, float factor) { this->scale_row(own, factor); });
#pragma unroll
    for (int i = 0; i < kSteps * kOwnRows; ++i) {
      weights.expanders[i] = {scales[i], this->scales_.zero(step.stage.bytes, step.index,
                                                            first + i / kOwnRows, i % kOwnRows)};
    }
    return weights;
  }

  __device__ __forceinline__ void multiply(const Step& step, int first_step,
                                           const Weights& weights) {
    pin(sums[0]), pin(sums[1]);
    if (kSteps == 2 && step.has_second) {
      multiply<kSteps>(step.stage, first_step, weights);
    } else {
      multiply<1>(step.stage, first_step, weights);
    }
    pin(sums[0]), pin(sums[1]);
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(Stage stage, int first_step, const Weights& weights) {
#pragma unroll
    for (int first = 0; first < kCount * kSlices; first += kBatchSlices) {
      std::uint32_t a[kBatchSlices][2][4];
#pragma unroll
      for (int slice = 0; slice < kBatchSlices; ++slice) {
        weights.expand(first + slice, a[slice]);
        pin(a[slice][0]), pin(a[slice][1]);
      }
      uint2 rows = descriptor(this->panel_address(stage, 2 * first_step + first / 4));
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
  __device__ __forceinline__ void multiply_alone(const Step& step, const Weights& weights) {
    const unsigned row = lane_index() % 8;
    const unsigned place = row * kPanelBytes + (lane_index() / 8 ^ row) * 16;
    std::uint32_t b[kSteps * kSlices / 2][4];
#pragma unroll
    for (int i = 0; i < kSteps * kSlices / 2; ++i) {
      ldmatrix_x4(b[i], this->panel_address(step.stage, i / 2) + (place ^ i % 2 * 64));
    }
#pragma unroll
    for (int slice = 0; slice < kSteps * kSlices; ++slice) {
      if (slice == kSlices && !step.has_second) break;
      std::uint32_t a[2][4];
      weights.expand(slice, a);
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        mma_bf16(sums[set], a[set], b[slice / 2][slice % 2 * 2], b[slice / 2][slice % 2 * 2 + 1]);
      }
    }
    step.slot.release_after(__float_as_uint(sums[0][0]) | __float_as_uint(sums[1][0]));
  }

  Converter converter_;
};

template <class F, bool kOwnZeros = false>
struct FourBitBf16Tiles {
  using Codes = F;
  static constexpr bool kZeros = kOwnZeros;
  static constexpr Arithmetic kArithmetic{F::kFormat, Format::bf16};
  using Heights = std::integer_sequence<int, 8, 16, 32, 48, 64, 80, 96, kTileRows>;
  template <int kRows>
  using Tile = FourBitBf16Tile<FourBitBf16Tiles, kRows>;
};

}  // namespace octomoe::cuda::sm90
