// The tiles for BF16 weights and activations. wgmma adds straight to the sums.
#pragma once

#include <type_traits>
#include <utility>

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
    add_block(all, rows_descriptor(step.stage), descriptor(step.stage.address()));
    wgmma_commit_and_wait();
    pin(all);
    step.slot.release();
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
    step.slot.release();
  }
};

struct Bf16Tiles {
  using Codes = core::Bf16;
  static constexpr Arithmetic kArithmetic{Format::bf16, Format::bf16};
  using Heights = std::integer_sequence<int, 16, 32, 64, kTileRows>;
  template <int kRows>
  using Tile = std::conditional_t<kRows == kTileRows, WideBf16Tile, NarrowBf16Tile<kRows>>;
};

}  // namespace octomoe::cuda::sm90
