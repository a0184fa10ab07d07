// What all swapped tiles share. Weights take wgmma's 64-row side, which alone can come from
// registers, and the `kRows` rows its narrow side: three rows pad to 16, not 128.
//
// Each warpgroup multiplies two sets of 64 weight rows. For gate/up they are the same features of
// each half. For down they are the even and the odd eights of one half, which leaves each warp with
// 32 consecutive outputs.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "cuda/sorted/intermediates.cuh"

namespace octomoe::cuda::sm90 {

/// A lane has this many weight rows, two in each set.
inline constexpr int kOwnRows = 4;

template <int kRows>
struct SwappedTile {
  static constexpr int kCount = kRows / 2;

  int warp;  ///< Among the math warps.
  bool down;
  float sums[2][kCount] = {};

  __device__ __forceinline__ explicit SwappedTile(const Start& start)
      : warp(start.warp), down(start.phase == Phase::down) {}

  __device__ __forceinline__ int row(int i) const { return i / 4 * 8 + 2 * lane_in_quad() + i % 2; }

 protected:
  /// The lane has outputs `own`, `own` + 8 and so on of its warp's.
  template <Format kFormat>
  __device__ __forceinline__ void store_partials_of(int own, const Buffers& buffers,
                                                    const Item& item, int first_output,
                                                    std::uint64_t policy) const {
    std::uint16_t* target = buffers.partials + first_output + warp * kPartialRun + own * 4 +
                            std::int64_t{item.first_row + row(0)} * buffers.partial_stride;
    const int rows = item.rows - row(0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const unsigned further = i / 4 * 8 + i % 2;
      if (i / 2 % 2 != 0) continue;
      store_if(static_cast<int>(further) < rows, target + further * buffers.partial_stride,
               pack_partials<kFormat>(sums[0][i], sums[1][i], sums[0][i + 2], sums[1][i + 2]),
               policy);
    }
  }
};

/// Moves a block of h, sums[0], to where quantising it beside such weights would put it. A row's
/// features lie in all eight warps, so they all call this. Features from `features` on become
/// zeros.
template <class Tile>
__device__ __forceinline__ void round_rows(Tile& tile, const Item& item, Format weights, int block,
                                           int features) {
  float (&values)[Tile::kCount] = tile.sums[0];
  unsigned* maxima = item.maxima(block % 2);
#pragma unroll
  for (int i = 0; i < Tile::kCount; ++i) {
    if (block * kStepCols + tile.output(0, i) >= features) values[i] = 0;
  }
  // Each turn halves the rows that a lane still answers for, as long as they are even in number.
  float largest[Tile::kCount / 2];
#pragma unroll
  for (int j = 0; j < Tile::kCount / 2; ++j) {
    largest[j] =
        fmaxf(fmaxf(fabsf(values[j / 2 * 4 + j % 2]), 0), fabsf(values[j / 2 * 4 + j % 2 + 2]));
  }
  constexpr int kHalvings = Tile::kCount % 16 == 0 ? 3 : Tile::kCount % 8 == 0 ? 2 : 1;
#pragma unroll
  for (int turn = 0; turn < 3; ++turn) {
    const bool upper = (lane_index() & 4 << turn) != 0;
#pragma unroll
    for (int j = 0; j < Tile::kCount / 2 >> std::min(turn + 1, int{kHalvings}); ++j) {
      const float kept = turn >= kHalvings ? largest[j]
                         : upper           ? largest[2 * j + 1]
                                           : largest[2 * j];
      const float given = turn >= kHalvings ? kept : upper ? largest[2 * j] : largest[2 * j + 1];
      largest[j] = fmaxf(kept, __shfl_xor_sync(kAllLanes, given, 4 << turn));
    }
  }
#pragma unroll
  for (int j = 0; j < Tile::kCount / 2 >> kHalvings; ++j) {
    const int index = (j << kHalvings) + quad_index();
    if (quad_index() >> kHalvings == 0)
      atomicMax(maxima + tile.row(index / 2 * 4 + index % 2), __float_as_uint(largest[j]));
  }
  sync_math_warps();  // The maxima are complete.
#pragma unroll
  for (int i = 0; i < Tile::kCount; ++i) {
    if (i / 2 % 2 != 0) continue;
    const float scale = core::activation_scale(weights, __uint_as_float(maxima[tile.row(i)]));
    const float factor = core::fp8_inverse_scale(scale);
    const auto rounded = static_cast<float2>(
        __nv_fp8x2_e4m3(make_float2(values[i] * factor, values[i + 2] * factor)));
    values[i] = rounded.x * scale;
    values[i + 2] = rounded.y * scale;
  }
}

}  // namespace octomoe::cuda::sm90
