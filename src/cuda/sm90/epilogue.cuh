// What happens to a finished tile, whatever its form.
//
// A Tile has sums[2][kCount], its two halves, and says where each sum belongs:
//   row(i)             the row within the item
//   output(half, i)    the weight row within the output tile
//   store_codes        quantises sums[0] as one block of h
//   store_bf16         stores it in BF16 instead
//   store_partials     stores both halves as down's result
#pragma once

#include "core/activation.h"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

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

/// core::ExpertActivation for whole arrays, with each choice made once. The result replaces `gate`.
template <int kCount>
__device__ __forceinline__ void activate(const core::ExpertActivation& activation,
                                         float (&gate)[kCount], const float (&up)[kCount]) {
  const bool limited = activation.up_limit != INFINITY;
  if (limited) transform(gate, [&](float g) { return core::at_most(g, activation.input_limit); });
  if (activation.kind == ActivationKind::silu) {
    transform(gate, [&](float g) {
      return core::gate_function(ActivationKind::silu, g, activation.alpha);
    });
  } else {
    transform_compactly(
        gate, [&](float g) { return core::gate_function(activation.kind, g, activation.alpha); });
  }
  if (limited) transform(gate, [&](float f) { return core::at_most(f, activation.output_limit); });
  if (!activation.gated) return;
  if (limited) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gate[i] *= activation.up(up[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gate[i] *= up[i] + activation.beta;
  }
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
__device__ __forceinline__ void finish_tile(const GemmParams& params, Shared& shared,
                                            const Item& item, int output_tile, Tile& tile) {
  const int first_output = item.first_output + output_tile * kTileOutputs;
  apply_terms(params, item, output_tile, tile);
  if (item.phase == Phase::down) {
    tile.template store_partials<Tiles::kFormat>(
        params.buffers, item, first_output,
        cache_policy(params.buffers.keep_in_l2 ? Evict::last : Evict::first));
    return;
  }
  const auto store_activations = [&](int block) {
    if constexpr (Arithmetic{Tiles::kFormat, Tiles::kA8}.scales_rows()) {
      tile.template store_codes<Tiles::kFormat>(params.buffers.h, shared, item, block);
    } else {
      tile.store_bf16(params.buffers.h, item, block, Arithmetic{Tiles::kFormat, false}.order(),
                      params.layer.intermediate());
    }
  };
  const core::ExpertActivation activation = item.activation;
  if (activation.is_plain_swiglu()) {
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
    store_activations(feature / kStepCols);
    feature += kHalfOutputs;
    if (feature >= end) return;
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i) tile.sums[0][i] = tile.sums[1][i];
  }
}

}  // namespace octomoe::cuda::sm90
