// A warp's products: 16 weight rows of each half, on mma's M side, times all the tile's rows.
#pragma once

#include "cuda/general/staged/scales.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/ptxas.cuh"

namespace octomoe::cuda::general::staged {

/// The rows of one mma.
inline constexpr int kSliceRows = 8;

/// A lane's sums for one slice, as mma's fragments: two rows times its four weight rows.
struct SliceSums {
  float values[2][4];

  __device__ __forceinline__ float& at(int row, int own) {
    return values[own / 2][own % 2 * 2 + row];
  }
};

template <class Step>
class WarpTile {
  using F = Step::Codes;
  using Expanders = LaneScales<Step>::Expanders;
  static constexpr int kLaneOctets = Step::kRowWords / 4;

 public:
  SliceSums slices[Step::kMostRows / kSliceRows];

  __device__ __forceinline__ WarpTile() {
    const unsigned lane = lane_index();
    constexpr auto weights = word_offset<Step, kWeightWords>;
    constexpr auto rows = word_offset<Step, Step::kRowWords>;
    weights_ = kept(Step::kExpands ? weights(own_place(), lane % 4)
                                   : weights(threadIdx.x / kWarp * 16 + lane % 16, lane / 16));
    rows_ = kept(kWeightBytes + (Step::kExpands ? rows(lane / 4, lane % 4 * kLaneOctets)
                                                : rows(lane % 8, lane / 8)));
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (SliceSums& slice : slices) slice = {};
  }

  /// Eight columns for each lane, which are two mma deep. By mma, half and place in the fragment.
  using Weights = std::uint32_t[2][2][4];
  using TwoSlices = std::uint32_t[2][4];

  /// The operands of a step's last products. They wait until after the next barrier, and keep the
  /// tensor cores busy while every warp's first loads are on their way. Zero points leave no
  /// registers for that.
  template <int kRows>
  struct Deferred {
    static constexpr int kTurns = kRows > 32 && !Step::kZeros ? 2 : 0;

    Weights weights = {};
    TwoSlices inputs[kTurns + 1] = {};
  };

  template <int kRows>
  __device__ __forceinline__ void finish(const Deferred<kRows>& deferred) {
#pragma unroll
    for (int i = 0; i < deferred.kTurns; ++i)
      multiply(kRows / kTurnRows - deferred.kTurns + i, deferred.weights, deferred.inputs[i]);
  }

  /// The whole warp calls it.
  template <int kRows>
  __device__ __forceinline__ void rescale(Deferred<kRows>& deferred, int own, float factor) {
    if (own == 0) finish(deferred), deferred = {};
#pragma unroll
    for (int i = 0; i < kRows / kSliceRows; ++i)
      slices[i].at(0, own) *= factor, slices[i].at(1, own) *= factor;
  }

  /// Adds a step's products for the first `kRows` rows. It calls between(turn, turns) after each
  /// eight mma.
  template <int kRows, class Between>
  __device__ __forceinline__ void add(std::uint32_t stage, const Expanders& expanders,
                                      Deferred<kRows>& deferred, Between between) {
    constexpr int kOctetTurns = kRows / kTurnRows;
    std::uint32_t codes[kOwnRows][4];
#pragma unroll
    for (int own = 0; Step::kExpands && own < kOwnRows; ++own) {
      load_shared(codes[own],
                  stage + weights_ + (own / 2 * kHalfRows + own % 2 * 8) * kWeightWords * 16);
    }
#pragma unroll
    for (int octet = 0; octet < kLaneOctets; ++octet) {
      Weights weights;
      if constexpr (Step::kExpands) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int own = i / 4 % 2 * 2 + i % 2;
          weights[i / 8][i / 4 % 2][i % 4] =
              expanders[own].pair(codes[own], 4 * octet + i / 8 * 2 + i / 2 % 2);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ldmatrix_x4(weights[i / 2][i % 2],
                      (stage + weights_ ^ i / 2 * 32) + i % 2 * kWeightBytes / 2);
      }
#pragma unroll
      for (int turn = 0; turn < kOctetTurns; ++turn) {
        const int late = octet + 1 < kLaneOctets ? -1 : turn + deferred.kTurns - kOctetTurns;
        TwoSlices inputs;
        load_inputs(late < 0 ? inputs : deferred.inputs[late], stage, octet, turn);
        if (octet == 0 && turn == 0) finish(deferred);
        if (late < 0) multiply(turn, weights, inputs);
        between(octet * kOctetTurns + turn, kLaneOctets * kOctetTurns);
      }
#pragma unroll
      for (int i = 0; octet + 1 == kLaneOctets && i < 16; ++i)
        deferred.weights[i / 8][i / 4 % 2][i % 4] = weights[i / 8][i / 4 % 2][i % 4];
    }
  }

 private:
  static constexpr int kTurnRows = 2 * kSliceRows;

  __device__ __forceinline__ void load_inputs(TwoSlices& inputs, std::uint32_t stage, int octet,
                                              int turn) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t address =
          (stage + rows_ ^ octet * 16) + (2 * turn + i) * kSliceRows * Step::kRowWords * 16;
      Step::kExpands ? load_shared(inputs[i], address) : ldmatrix_x4(inputs[i], address);
    }
  }

  __device__ __forceinline__ void multiply(int turn, const Weights& weights,
                                           const TwoSlices& inputs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slice = i / 2 % 2;
      mma_bf16(slices[2 * turn + slice].values[i % 2], weights[i / 4][i % 2],
               inputs[slice][i / 4 * 2], inputs[slice][i / 4 * 2 + 1]);
    }
  }

  __device__ __forceinline__ static void load_shared(std::uint32_t (&words)[4],
                                                     std::uint32_t address) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }

  std::uint32_t weights_;  ///< Where the lane's first word lies in a stage.
  std::uint32_t rows_;
};

}  // namespace octomoe::cuda::general::staged
