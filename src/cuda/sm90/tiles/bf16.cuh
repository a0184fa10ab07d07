// The tiles for BF16 activations. Weights are scaled before their products, if at all, so wgmma
// adds straight to the sums.
#pragma once

#include <type_traits>

#include "cuda/sm90/tiles/expanding.cuh"
#include "cuda/sm90/tiles/narrow.cuh"
#include "cuda/sm90/tiles/wide.cuh"

namespace octomoe::cuda::sm90 {

/// Both halves are one wgmma, which reads shared memory least for its arithmetic.
struct WideBf16Tile : WideTile {
  using WideTile::WideTile;

  __device__ __forceinline__ void add(const Step& step) {
    auto& all = reinterpret_cast<float (&)[2 * kCount]>(sums);
    pin(all);
    wgmma_fence();
    add_block(all, rows_descriptor(step.stage), descriptor(shared_address(step.stage.bytes)));
    wgmma_commit_and_wait();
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
    wgmma_fence();
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      add_block(sums[set], this->weights_descriptor(step.stage, set),
                this->rows_descriptor(step.stage));
    }
    wgmma_commit_and_wait();
    pin(sums[0]), pin(sums[1]);
    step.release();
  }
};

/// `kZeros` is whether the weights have zero points of their own.
template <class F, bool kZeros>
struct Bf16Tiles {
  static constexpr Format kFormat = F::kFormat;
  static constexpr bool kA8 = false;
  static constexpr bool kStagesScales = stages_scales<F, kZeros>(kMaxStagedRows);
  template <int kRows>
  using Tile = std::conditional_t<
      kFormat == Format::bf16,
      std::conditional_t<kRows == kTileRows, WideBf16Tile, NarrowBf16Tile<kRows>>,
      ExpandingTile<F, kZeros, kRows>>;
};

}  // namespace octomoe::cuda::sm90
