// The tile for four-bit weights and FP8 activations. Each row of those has one scale, so the sums
// stay in the tensor cores. A lane looks up the weights for the next products while the last ones
// run.
//
// A Codec's ToFp8 has kE5m2, widen() and rest() as its Scales do, and look_up(row, scale, word,
// half). With kScaleInTable that applies the scale. Otherwise the sums are kept in units of a
// step's scale.
#pragma once

#include <utility>

#include "cuda/sm90/tiles/four_bit.cuh"

namespace octomoe::cuda::sm90 {

template <class Tiles, int kRows>
class FourBitFp8Tile : public FourBitTile<Tiles, kRows> {
  using Base = FourBitTile<Tiles, kRows>;
  using ToFp8 = Codec<typename Tiles::Codes>::template ToFp8<kOwnRows>;
  static constexpr int kSlices = kStepCols / 32;
  static constexpr int kBatchSlices = kRows <= 96 ? 2 : 1;
  static constexpr int kBlocks = 2 * kOwnRows;  ///< A lane's in a stage, as [step][row].
  using Scales = std::uint32_t[kBlocks];
  using Codes = Base::Words[kBlocks];

 public:
  using Base::Base;
  using Base::kCount, Base::sums;

  __device__ __forceinline__ void add(const Step& step) {
    // Each has a bit for each block. Nearly always, one pass takes them all.
    unsigned left = 0;
    unsigned taken = ~0U;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      Scales scales;
      this->scales_.template read<ToFp8>(step.stage.bytes, step.index, 0, scales);
      Codes codes;
      read_codes(step.stage, 0, ~0U, codes);
      if constexpr (ToFp8::kScaleInTable) {
        if (__any_sync(kAllLanes, !is_first || to_fp8_.any_outside(scales))) [[unlikely]] {
          taken = is_first ? nonzero_blocks(step.stage) : left;
          if (__any_sync(kAllLanes, (taken & to_fp8_.outside(scales)) != 0)) {
            left = to_fp8_.move_windows(scales, taken, is_first && step.index == 0,
                                        [&](int own, float by) { this->scale_row(own, by); });
            taken &= ~to_fp8_.outside(scales);
          } else {
            left = 0;
          }
#pragma unroll
          for (int i = 0; i < 4 * kOwnRows; ++i) codes[i / 4][i % 4] *= taken >> i / 4 & 1;
        }
      }
      multiply(step, scales, taken, codes);
      // All four warps must issue the same products.
      const bool again = ToFp8::kScaleInTable && any_in_warpgroup(2 + this->warp / 4, left != 0);
      wgmma_wait();
      pin(sums[0]), pin(sums[1]);
      if (!again) break;
    }
    step.slot.release();
  }

  __device__ __forceinline__ void complete() {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair =
          *reinterpret_cast<const float2*>(this->item_->row_scales() + this->row(i));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& sum = sums[j / 4][i + j % 4];
        sum = sum * to_fp8_.rest(j / 2) * (j % 2 == 0 ? pair.x : pair.y);
      }
    }
  }

 private:
  /// Those of blocks that are not `taken` become zeros.
  __device__ __forceinline__ void read_codes(Stage stage, int step, unsigned taken,
                                             Codes& codes) const {
#pragma unroll
    for (int i = step * kOwnRows; i < (step + 1) * kOwnRows; ++i) {
#pragma unroll
      for (std::uint32_t& word : codes[i]) word = 0;
      if ((taken >> i & 1) != 0) this->load_words(stage, step, i % kOwnRows, codes[i]);
    }
  }

  /// A bit for each. The others' scales do not matter, and padding has zeros for both.
  __device__ __forceinline__ unsigned nonzero_blocks(Stage stage) const {
    unsigned blocks = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      typename Base::Words words;
      this->load_words(stage, i / kOwnRows, i % kOwnRows, words);
      if ((words[0] | words[1] | words[2] | words[3]) != 0) blocks |= 1U << i;
    }
    return blocks;
  }

  /// It does not wait for the last products.
  __device__ __forceinline__ void multiply(const Step& step, const Scales& scales, unsigned taken,
                                           Codes& codes) {
    pin(sums[0]), pin(sums[1]);
#pragma unroll
    for (int first = 0; first < 2 * kSlices; first += kBatchSlices) {
      if (first == kSlices && !step.has_second) break;
      if (first == kSlices / 2) read_codes(step.stage, 1, taken, codes);
      const int blocks = first / kSlices * kOwnRows;
      std::uint32_t a[kBatchSlices][2][4];
#pragma unroll
      for (int i = 0; i < 8 * kBatchSlices; ++i) {
        const int block = blocks + i / 4 % 2 * 2 + i % 2;
        a[i / 8][i / 4 % 2][i % 4] = to_fp8_.look_up(
            block % kOwnRows, scales[block], codes[block][first % kSlices + i / 8], i / 2 % 2);
      }
#pragma unroll
      for (auto& slice : a) pin(slice[0]), pin(slice[1]);
      if constexpr (!ToFp8::kScaleInTable) {
        if (first % kSlices == 0) change_units(scales + blocks);
      }
      uint2 rows = descriptor(this->panel_address(step.stage, first / kSlices));
      rows.x += first % kSlices * 2;
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBatchSlices; rows.x += i % 2 * 2, ++i) {
        if constexpr (ToFp8::kE5m2) {
          add_e5m2_slice(sums[i % 2], a[i / 2][i % 2], rows);
        } else {
          add_e4m3_slice(sums[i % 2], a[i / 2][i % 2], rows);
        }
      }
      wgmma_commit_and_wait<1>();
    }
  }

  __device__ __forceinline__ void change_units(const std::uint32_t* scales) {
    wgmma_wait();
    pin(sums[0]), pin(sums[1]);
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own)
      this->scale_row(own, to_fp8_.change_unit(own, scales[own]));
    pin(sums[0]), pin(sums[1]);
  }

  ToFp8 to_fp8_;
};

template <class F>
struct FourBitFp8Tiles {
  using Codes = F;
  static constexpr bool kZeros = false;
  static constexpr Arithmetic kArithmetic{F::kFormat, Format::fp8};
  using Heights = std::integer_sequence<int, 16, 32, 48, 64, 80, 96, kTileRows>;
  template <int kRows>
  using Tile = FourBitFp8Tile<FourBitFp8Tiles, kRows>;
};

}  // namespace octomoe::cuda::sm90
