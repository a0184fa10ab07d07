// The checked description of one call's tokens. A slot is one (token, k) pair.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "core/formats/fp8.h"
#include "core/layer.h"
#include "core/portable.h"
#include "octomoe/experts.h"

namespace octomoe::core {

/// Rows of activations: plain floats, or FP8 codes with scales.
struct Rows {
  Array values;  ///< [rows, cols], with unit column stride.
  Array scales;  ///< [rows, cols / kActivationBlock]; present only for FP8.
  /// Unless it is 0, the rows lie in slabs of this many, with a gap after each.
  unsigned slab_rows = 0;
  unsigned first = 0;          ///< Where row 0 lies in its slab.
  std::int64_t value_gap = 0;  ///< In elements.
  std::int64_t scale_gap = 0;

  /// The rows from `row` on. With slabs, this is the only way to reach any but row 0.
  [[nodiscard]] OCTOMOE_INLINE Rows from_row(int row) const {
    Rows rest = {values.from_row(row), scales.from_row(row), slab_rows, 0, value_gap, scale_gap};
    if (slab_rows == 0) return rest;
    const unsigned slabs = (first + row) / slab_rows;
    rest.first = first + row - slabs * slab_rows;
    rest.values.skip(slabs * value_gap);
    rest.scales.skip(slabs * scale_gap);
    return rest;
  }
};

/// A slot's routing weight, at each of the three places where it may apply; the others are 1.
struct SlotFactors {
  float input;    ///< Multiplies the first GEMM's sum, before its bias.
  float gate_up;  ///< Multiplies it after the bias.
  float output;   ///< Multiplies the down projection, after its bias.

  [[nodiscard]] OCTOMOE_INLINE float preactivation(float sum, float bias) const {
    return (sum * input + bias) * gate_up;
  }
};

OCTOMOE_INLINE SlotFactors slot_factors(WeightOn on, float weight) {
  return {.input = on == WeightOn::input ? weight : 1.0F,
          .gate_up = on == WeightOn::gate_up ? weight : 1.0F,
          .output = on == WeightOn::output ? weight : 1.0F};
}

struct Batch {
  Rows x;         ///< [tokens, hidden].
  Array ids;      ///< [tokens, top_k], global.
  Array weights;  ///< [tokens, top_k].
  Array add;      ///< [tokens, hidden] with unit column stride, or absent.
  /// [tokens, hidden], or [tokens * top_k, hidden] without `combine`; unit column stride.
  /// It may be the same memory as `x` or `add`, row for row.
  Array out;
  const std::int32_t* live_tokens = nullptr;  ///< Counts from the start of the whole call.
  int first_token = 0;                        ///< Where this chunk starts in the whole call.
  int tokens = 0;
  Divisor top_k;
  float scale = 1;
  WeightOn weight_on = WeightOn::output;
  bool combine = true;
  bool leaves_skipped = false;  ///< With top_k 1: a skipped slot's row of `out` is not written.

  [[nodiscard]] OCTOMOE_INLINE int slots() const { return tokens * top_k; }
  [[nodiscard]] OCTOMOE_INLINE int out_rows() const { return combine ? tokens : slots(); }

  /// How many of these tokens are live. The rest cost nothing and come out zero.
  [[nodiscard]] OCTOMOE_INLINE int live() const {
    if (live_tokens == nullptr) return tokens;
    const int limit = *live_tokens;
    if (limit <= first_token) return 0;
    return limit - first_token < tokens ? limit - first_token : tokens;
  }

  [[nodiscard]] OCTOMOE_INLINE SlotFactors factors(int token, int k) const {
    return slot_factors(weight_on, weights.at(token, k));
  }

  /// Tokens [first, first + count).
  [[nodiscard]] Batch chunk(int first, int count) const {
    Batch part = *this;
    part.x = x.from_row(first);
    part.ids = ids.from_row(first);
    part.weights = weights.from_row(first);
    part.add = add.from_row(first);
    part.out = out.from_row(combine ? first : std::int64_t{first} * top_k);
    part.first_token = first_token + first;
    part.tokens = count;
    return part;
  }
};

}  // namespace octomoe::core
