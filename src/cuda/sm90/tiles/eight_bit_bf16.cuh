// The tile for 8-bit weights that are expanded to BF16 in registers. A lane expands 16 bytes of
// each of four weight rows in a step, for the next products while the last ones run.
#pragma once

#include <utility>

#include "cuda/sm90/tiles/narrow.cuh"
#include "cuda/sm90/tiles/own_scales.cuh"

namespace octomoe::cuda::sm90 {

template <class F, bool kZeros, int kRows>
class EightBitBf16Tile : public NarrowTile<kRows> {
  static constexpr int kSlices = 4;  ///< Of 16 columns.
  static constexpr int kRowBytes = 16 * kSlices;

 public:
  using NarrowTile<kRows>::sums;

  __device__ __forceinline__ explicit EightBitBf16Tile(const Start& start)
      : NarrowTile<kRows>(start), scales_(start, [&](int own) { return tile_row(own); }) {}

  __device__ __forceinline__ void add(const Step& step) {
    alignas(16) std::uint32_t words[kOwnRows][4];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      *reinterpret_cast<uint4*>(words[own]) = reinterpret_cast<const uint4*>(
          step.stage.bytes + tile_row(own) * kRowBytes)[lane_in_quad()];
    }
    Expander<F, kZeros> expanders[kOwnRows] = {};
    scales_.take(expanders);

    uint2 rows = descriptor(step.stage.address() + Stage::kPanel);
    pin(sums[0]), pin(sums[1]);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice, rows.x += 2) {
      std::uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = i / 4 * 2 + i % 2;
        a[i / 4][i % 4] = expanders[own].pair(words[own], 2 * slice + i / 2 % 2);
      }
      pin(a[0]), pin(a[1]);
      wgmma_fence();
      add_slice(sums[0], a[0], rows);
      add_slice(sums[1], a[1], rows);
      if (slice + 1 < kSlices) wgmma_commit_and_wait<1>();
    }
    wgmma_commit_and_wait();
    pin(sums[0]), pin(sums[1]);
    step.slot.release();
  }

 private:
  __device__ __forceinline__ int tile_row(int own) const {
    return this->output(own / 2, own % 2 * 2);
  }

  OwnScales<F, kZeros> scales_;
};

/// `kZeros` is whether the weights have zero points of their own.
template <class F, bool kZeros = false>
struct EightBitBf16Tiles {
  using Codes = F;
  static constexpr Arithmetic kArithmetic{F::kFormat, Format::bf16};
  using Heights = std::integer_sequence<int, 16, 32, 64, kTileRows>;
  template <int kRows>
  using Tile = EightBitBf16Tile<F, kZeros, kRows>;
};

}  // namespace octomoe::cuda::sm90
