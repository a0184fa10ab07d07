// The tiles for BF16 activations. Weights are scaled before their products, if at all, so wgmma
// adds straight to the sums.
#pragma once

#include <type_traits>

#include "cuda/codes.cuh"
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

/// A lane decodes 16 bytes (32 of FP16) of each of four weight rows in a step. It decodes for the
/// next wgmmas while the last ones run.
template <class F, bool kZeros, int kRows>
class DecodingTile : public NarrowTile<kRows> {
  static constexpr Format kFormat = F::kFormat;
  static constexpr Arithmetic kArithmetic{kFormat, false};
  static constexpr int kCols = kArithmetic.step_cols();
  static constexpr int kWords = kArithmetic.weight_bytes() / 16;

 public:
  using NarrowTile<kRows>::sums;

  __device__ __forceinline__ explicit DecodingTile(const Start& start)
      : NarrowTile<kRows>(start),
        scales_(start, lane_in_quad() * (kCols / 4), [&](int i) { return tile_row(i); }) {}

  __device__ __forceinline__ void add(const Step& step) {
    alignas(16) std::uint32_t words[kOwnRows][kWords];
    Scaler<F> scalers[kOwnRows];
    std::uint32_t offsets[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) load_words(step.stage, tile_row(i), words[i]);
    scales_.take(scalers, offsets, kCols);

    pin(sums[0]), pin(sums[1]);
#pragma unroll
    for (int slice = 0; slice < kCols / 16; ++slice) {
      std::uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = i / 4 * 2 + i % 2;
        a[i / 4][i % 4] =
            scalers[own](code_pair<F>(words[own], 2 * slice + i / 2 % 2, offsets[own]));
      }
      pin(a[0]), pin(a[1]);
      uint2 rows = this->rows_descriptor(step.stage, slice / 4);
      rows.x += slice % 4 * 2;
      begin_multiplies();
      add_slice(sums[0], a[0], rows);
      add_slice(sums[1], a[1], rows);
      if (slice + 1 < kCols / 16) finish_multiplies<1>();
    }
    finish_multiplies();
    pin(sums[0]), pin(sums[1]);
    step.release();
  }

 private:
  __device__ __forceinline__ int tile_row(int i) const { return this->output(i / 2, i % 2 * 2); }

  __device__ __forceinline__ static void load_words(const Stage& stage, int row,
                                                    std::uint32_t (&words)[kWords]) {
    const auto* source =
        reinterpret_cast<const uint4*>(stage.bytes + Stage::weights({kFormat, false}, row));
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      reinterpret_cast<uint4*>(words)[i] =
          source[kWords == 4 ? lane_in_quad() : (2 * lane_in_quad() + i) ^ quad_index()];
    }
  }

  OwnScales<F, kZeros> scales_;
};

/// `kZeros` is whether the weights have zero points of their own.
template <class F, bool kZeros>
struct A16Tiles {
  static constexpr Format kFormat = F::kFormat;
  static constexpr bool kA8 = false;
  template <int kRows>
  using Tile = std::conditional_t<
      kFormat == Format::bf16,
      std::conditional_t<kRows == kTileRows, WideBf16Tile, NarrowBf16Tile<kRows>>,
      DecodingTile<F, kZeros, kRows>>;
};

}  // namespace octomoe::cuda::sm90
