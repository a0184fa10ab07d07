// A warp's products with quantised weights: a set of its own times all the tile's rows, so that no
// weight is expanded twice.
#pragma once

#include "cuda/general/staged/scales.cuh"
#include "cuda/general/staged/sums.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/ptxas.cuh"
#include "cuda/ptx/shared.cuh"

namespace octomoe::cuda::general::staged {

template <class Step>
class ExpandingTile : public WarpSums<1, kExpandingTileRows> {
  static constexpr int kLaneOctets = Step::kRowWords / 4;
  /// A turn is two slices times an octet of each lane's columns, which is two mma deep.
  static constexpr int kTurnRows = 2 * kSliceRows;
  using Weights = std::uint32_t[2][2][4];  ///< By depth, half and place in the fragment.
  using TwoSlices = std::uint32_t[2][4];

 public:
  __device__ __forceinline__ ExpandingTile()
      : weights_(kept(word_offset<Step, kWeightWords>(own_place(), lane_in_quad()))),
        rows_(kept(kWeightBytes + word_offset<Step, Step::kRowWords>(
                                      quad_index(), lane_in_quad() * kLaneOctets))) {}

  /// For a step's last turns. Zero points leave no registers for deferring any.
  template <int kRows>
  struct Operands {
    static constexpr int kTurns = kRows > 32 && !Step::kZeros ? 2 : 0;

    Weights weights = {};
    TwoSlices inputs[2] = {};
  };

  template <int kRows>
  __device__ __forceinline__ void multiply(const Operands<kRows>& operands) {
#pragma unroll
    for (int i = 0; i < operands.kTurns; ++i)
      multiply(kRows / kTurnRows - operands.kTurns + i, operands.weights, operands.inputs[i]);
  }

  /// The whole warp calls it, for each of a lane's weight rows in turn.
  template <int kRows>
  __device__ __forceinline__ void rescale(Operands<kRows>& deferred, int own, float factor) {
    if (own == 0) multiply(deferred), deferred = {};
#pragma unroll
    for (int i = 0; i < kRows / kSliceRows; ++i)
      sets[0][i].at(0, own) *= factor, sets[0][i].at(1, own) *= factor;
  }

  /// Adds the deferred products and a step's, and defers its last. It calls fetch(first, end) for
  /// all of a stage's `kCopies`.
  template <int kCopies, int kRows, class Fetch>
  __device__ __forceinline__ void add(std::uint32_t stage, Operands<kRows>& deferred, Fetch fetch,
                                      const LaneScales<Step>::Expanders& expanders) {
    constexpr int kOctetTurns = kRows / kTurnRows;
    // A tall tile spreads the copies over the first half of its step, but for the crowded start.
    constexpr int kFirstTurn = kRows > 32 ? kLaneOctets * kOctetTurns / 8 : 0;
    constexpr int kCopyTurns = kRows > 32 ? kLaneOctets * kOctetTurns / 2 - kFirstTurn : 1;
    std::uint32_t codes[kOwnRows][4];
#pragma unroll
    for (int octet = 0; octet < kLaneOctets; ++octet) {
      load_codes(codes, stage, octet);
      Weights weights;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int own = i / 4 % 2 * 2 + i % 2;
        weights[i / 8][i / 4 % 2][i % 4] =
            expanders[own].pair(codes[own], 4 * octet + i / 8 * 2 + i / 2 % 2);
      }
#pragma unroll
      for (int turn = 0; turn < kOctetTurns; ++turn) {
        const int late = octet + 1 < kLaneOctets ? -1 : turn + deferred.kTurns - kOctetTurns;
        TwoSlices inputs;
        load_inputs(late < 0 ? inputs : deferred.inputs[late], stage, octet, turn);
        if (octet == 0 && turn == 0) multiply(deferred);
        if (late < 0) multiply(turn, weights, inputs);
        const int copy_turn = octet * kOctetTurns + turn - kFirstTurn;
        fetch(copy_turn * kCopies / kCopyTurns, (copy_turn + 1) * kCopies / kCopyTurns);
      }
#pragma unroll
      for (int i = 0; octet + 1 == kLaneOctets && i < 16; ++i)
        deferred.weights[i / 8][i / 4 % 2][i % 4] = weights[i / 8][i / 4 % 2][i % 4];
    }
  }

 private:
  /// Those that are due at that octet. Zero points leave registers for only half a word at a time.
  __device__ __forceinline__ void load_codes(std::uint32_t (&codes)[kOwnRows][4],
                                             std::uint32_t stage, int octet) const {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const std::uint32_t word =
          stage + weights_ + (own / 2 * kHalfRows + own % 2 * 8) * kWeightWords * 16;
      const int first = 4 * octet / kLaneOctets;
      if (!Step::kZeros && first == 0) load_shared(codes[own], word);
      if (Step::kZeros && first % 2 == 0)
        load_shared(codes[own][first], codes[own][first + 1], word + 4 * first);
    }
  }

  __device__ __forceinline__ void load_inputs(TwoSlices& inputs, std::uint32_t stage, int octet,
                                              int turn) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_shared(inputs[i], (stage + rows_ ^ octet * 16) +
                                 (2 * turn + i) * kSliceRows * Step::kRowWords * 16);
  }

  __device__ __forceinline__ void multiply(int turn, const Weights& weights,
                                           const TwoSlices& inputs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slice = i / 2 % 2;
      mma_bf16(sets[0][2 * turn + slice].values[i % 2], weights[i / 4][i % 2],
               inputs[slice][i / 4 * 2], inputs[slice][i / 4 * 2 + 1]);
    }
  }

  std::uint32_t weights_;  ///< Where the lane's first word lies in a stage.
  std::uint32_t rows_;
};

}  // namespace octomoe::cuda::general::staged
