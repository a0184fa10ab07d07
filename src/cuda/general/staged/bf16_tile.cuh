// A warp's products with BF16 weights: two sets times half of the tile's rows. With nothing to
// expand, a square shape reads less shared memory.
#pragma once

#include "cuda/general/staged/sums.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/ptxas.cuh"

namespace octomoe::cuda::general::staged {

template <class Step>
class Bf16Tile : public WarpSums<2, kTileRows> {
 public:
  __device__ __forceinline__ Bf16Tile() {
    const unsigned lane = lane_index();
    weights_ = kept(word_offset<Step, kWeightWords>(place(0) / 16 * 16 + lane % 16, lane / 16));
    rows_ = kept(kWeightBytes + word_offset<Step, Step::kRowWords>(
                                    first_row() + lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  /// For 16 columns, which are half a step.
  template <int kRows>
  struct Operands {
    std::uint32_t weights[kSets][2][4] = {};           ///< By set and half.
    std::uint32_t inputs[kRows / kLeastRows][4] = {};  ///< Two slices each.
  };

  template <int kRows>
  __device__ __forceinline__ void multiply(const Operands<kRows>& operands) {
#pragma unroll
    for (int slice = 0; slice < 2 * kRows / kLeastRows; ++slice) {
      const std::uint32_t* inputs = operands.inputs[slice / 2] + slice % 2 * 2;
#pragma unroll
      for (int i = 0; i < 2 * kSets; ++i) {
        mma_bf16(sets[i / 2][slice].values[i % 2], operands.weights[i / 2][i % 2], inputs[0],
                 inputs[1]);
      }
    }
  }

  /// Adds the deferred products and the first half of a step's, and defers the second. It calls
  /// fetch(first, end) for all of a stage's `kCopies`.
  template <int kCopies, int kRows, class Fetch>
  __device__ __forceinline__ void add(std::uint32_t stage, Operands<kRows>& deferred, Fetch fetch) {
    Operands<kRows> first;
    load(first, stage, 0);
    multiply(deferred);
    load(deferred, stage, 1);
    fetch(0, kCopies);  // Any sooner, they would hold up the loads, whose pipe they share.
    multiply(first);
  }

 private:
  template <int kRows>
  __device__ __forceinline__ void load(Operands<kRows>& operands, std::uint32_t stage,
                                       int part) const {
#pragma unroll
    for (int i = 0; i < 2 * kSets; ++i) {
      ldmatrix_x4(
          operands.weights[i / 2][i % 2],
          (stage + weights_ ^ part * 32) + (i % 2 * kHalfRows + i / 2 * 16) * kWeightWords * 16);
    }
#pragma unroll
    for (int i = 0; i < kRows / kLeastRows; ++i)
      ldmatrix_x4(operands.inputs[i],
                  (stage + rows_ ^ part * 32) + i * kLeastRows * Step::kRowWords * 16);
  }

  std::uint32_t weights_;  ///< Where the lane's row of the first ldmatrix lies in a stage.
  std::uint32_t rows_;
};

}  // namespace octomoe::cuda::general::staged
