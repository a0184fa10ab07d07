// What happens to a finished tile, whatever its form.
//
// A Tile has sums[2][kCount], its two halves, and says where each sum belongs:
//   row(i)             the row within the item
//   output(half, i)    the weight row within the output tile
//   store_partials     stores both halves as down's result
// and it stores sums[0] as one block of h, with store_codes, store_bf16 or store_activations.
#pragma once

#include <type_traits>

#include "core/activation.h"
#include "cuda/sm90/shared.cuh"
#include "cuda/sm90/tiles/swapped.cuh"
#include "cuda/sm90/tiles/wide.cuh"

namespace octomoe::cuda::sm90 {

/// core::at_most in one instruction.
__device__ __forceinline__ float min_or_nan(float value, float limit) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(value), "f"(limit));
  return value;
}

template <int kCount, class Function>
__device__ __forceinline__ void transform(float (&values)[kCount], Function function) {
#pragma unroll
  for (float& value : values) value = function(value);
}

/// The same in a rolled loop, for a long function. Registers cannot be indexed, so they rotate.
template <int kCount, class Function>
__device__ __forceinline__ void transform_compactly(float (&values)[kCount], Function function) {
  constexpr int kTurn = (kCount + 7) / 8;
#pragma unroll 1
  for (int done = 0; done < kCount; done += kTurn) {
    float results[kTurn];
#pragma unroll
    for (int i = 0; i < kTurn; ++i) results[i] = function(values[i]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i + kTurn < kCount ? values[(i + kTurn) % kCount] : results[i % kTurn];
    }
  }
}

/// core::ExpertActivation for whole arrays, with each choice made once. The result replaces `gate`,
/// and if it is gated, `up` is spoilt.
template <int kCount>
__device__ __forceinline__ void activate(const core::ExpertActivation& activation,
                                         float (&gate)[kCount], float (&up)[kCount]) {
  const bool limited = activation.up_limit != INFINITY;
  if (limited) transform(gate, [&](float g) { return min_or_nan(g, activation.input_limit); });
  if (activation.kind == ActivationKind::silu) {
    transform(gate, [&](float g) {
      return core::gate_function(ActivationKind::silu, g, activation.alpha, activation.gate_cap);
    });
  } else {
    transform_compactly(gate, [&](float g) {
      return core::gate_function(activation.kind, g, activation.alpha, activation.gate_cap);
    });
  }
  if (activation.output_limit != INFINITY)
    transform(gate, [&](float f) { return min_or_nan(f, activation.output_limit); });
  if (!activation.gated) return;
  if (limited)
    transform(up, [&](float u) {
      return -min_or_nan(-min_or_nan(u, activation.up_limit), activation.up_limit);
    });
  if (activation.up_cap != INFINITY)
    transform_compactly(up, [&](float u) { return core::capped(u, activation.up_cap); });
#pragma unroll
  for (int i = 0; i < kCount; ++i) gate[i] *= up[i] + activation.beta;
}

/// Replaces each sum by function(sum, its row, its output).
template <class Tile, class Function>
__device__ __forceinline__ void update_sums(Tile& tile, Function function) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i) {
      tile.sums[half][i] = function(tile.sums[half][i], tile.row(i), tile.output(half, i));
    }
  }
}

/// Applies channel scales, biases, and a routing weight that comes before the activation.
template <class Tile>
__device__ __forceinline__ void apply_terms(const Params& params, const Item& item, int output_tile,
                                            Tile& tile) {
  const WeightOn weight_on = item.phase == Phase::down ? WeightOn::output : params.batch.weight_on;
  const auto weigh = [&](float sum, int row, int) { return sum * item.routing_weight[row]; };
  if (weight_on == WeightOn::input) update_sums(tile, weigh);
  if (item.has_output_terms) {
    const float2* terms = item.output_terms(output_tile);
    update_sums(
        tile, [&](float sum, int, int output) { return sum * terms[output].x + terms[output].y; });
  }
  if (weight_on == WeightOn::gate_up) update_sums(tile, weigh);
}

template <class Tiles, class Tile>
__device__ __forceinline__ void finish_tile(const GemmParams& params, auto& shared,
                                            const Item& item, int output_tile, Tile& tile) {
  const int first_output = item.first_output + output_tile * kTileOutputs;
  apply_terms(params, item, output_tile, tile);
  if (item.phase == Phase::down) {
    const std::uint64_t policy =
        cache_policy(params.buffers.keep_in_l2 ? Evict::last : Evict::first);
    if constexpr (Tiles::kArithmetic.scales_blocks() && std::is_base_of_v<WideTile, Tile>) {
      if (params.buffers.packed)
        return tile.store_packed(params.buffers, item, first_output, policy);
    }
    tile.template store_partials<Tiles::kArithmetic.activations>(params.buffers, item, first_output,
                                                                 policy);
    return;
  }
  const auto store_activations = [&](int block) {
    if constexpr (Tiles::kArithmetic.four_bit()) {
      tile.store_activations(params.buffers.h, item, block, params.layer.intermediate());
    } else if constexpr (Tiles::kArithmetic.scales_rows()) {
      tile.template store_codes<Tiles::kArithmetic.activations>(params.buffers.h, shared.transposed,
                                                                item, block);
    } else {
      constexpr ColumnOrder kOrder = Tiles::kArithmetic.order();
      tile.store_bf16(params.buffers.h, item, block, kOrder, params.layer.intermediate());
    }
  };
  constexpr bool kMayRound = Tiles::kArithmetic.expands() && !Tiles::kArithmetic.a8() &&
                             Tiles::Codes::kTakesA8 && Tiles::kArithmetic.weights != Format::int8;
  const bool rounds = kMayRound && params.rounds;
  const core::ExpertActivation activation = item.activation;
  if (activation.is_plain_swiglu() && !rounds) {
    // In one run of code, the arithmetic hides behind the special-function instructions.
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i) {
      tile.sums[0][i] = core::times_sigmoid(tile.sums[0][i], tile.sums[0][i]) * tile.sums[1][i];
    }
    store_activations(first_output / kStepCols);
    return;
  }
  // Ungated, the second half is another block of features, and takes a second turn.
  const int end = min(first_output + (activation.gated ? kHalfOutputs : kTileOutputs),
                      params.layer.intermediate());
#pragma unroll 1
  for (int feature = first_output;;) {
    pin(tile.sums[1]);  // Work on it that was hoisted out of the loop would spill.
    activate(activation, tile.sums[0], tile.sums[1]);
    if constexpr (kMayRound) {
      if (rounds)
        round_rows(tile, item, Tiles::Codes::kFormat, feature / kStepCols,
                   params.layer.intermediate());
    }
    store_activations(feature / kStepCols);
    feature += kHalfOutputs;
    if (feature >= end) return;
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i) tile.sums[0][i] = tile.sums[1][i];
  }
}

}  // namespace octomoe::cuda::sm90
