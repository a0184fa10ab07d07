// How a format is multiplied, and the shape that this gives a step.
//
// With a8, and with FP16 weights, activations are scaled into the weights' own type, which wgmma
// takes as it is. Otherwise activations are BF16. So are weights in that format; all others are
// decoded in registers, from where wgmma can take them.
#pragma once

#include "core/formats/table.h"
#include "core/portable.h"

namespace octomoe::cuda::sorted {

/// Where BF16 activations keep each column, so that it meets its weight: see codes.cuh.
struct ColumnOrder {
  int lane_cols;  ///< The consecutive weights that a lane takes. With 2, no column moves.
  bool interleaves_halves;

  [[nodiscard]] OCTOMOE_INLINE int place(int col) const {
    const int own = col & (lane_cols - 1);
    const int rank = interleaves_halves ? (own & ~7) + own % 4 * 2 + own / 4 % 2 : own;
    const int lane = ((col & lane_cols) != 0 ? 1 : 0) + ((col & 2 * lane_cols) != 0 ? 2 : 0);
    return (col & -4 * lane_cols) + rank / 2 * 8 + 2 * lane + rank % 2;
  }
};

struct Arithmetic {
  Format format;
  bool a8;

  [[nodiscard]] OCTOMOE_INLINE constexpr int weight_bits() const {
    if (format == Format::int4 || format == Format::mxfp4) return 4;
    return format == Format::bf16 || format == Format::fp16 ? 16 : 8;
  }
  [[nodiscard]] OCTOMOE_INLINE constexpr bool expands() const { return !a8 && weight_bits() != 16; }
  /// Whether each row of activations has a scale for each step.
  [[nodiscard]] OCTOMOE_INLINE constexpr bool scales_rows() const {
    return a8 || format == Format::fp16;
  }
  [[nodiscard]] OCTOMOE_INLINE constexpr int activation_bytes() const { return a8 ? 1 : 2; }
  [[nodiscard]] OCTOMOE_INLINE constexpr int step_cols() const {
    return a8 || weight_bits() == 4 ? 128 : 64;
  }
  /// Of one weight row in a step: 64 or 128.
  [[nodiscard]] OCTOMOE_INLINE constexpr int weight_bytes() const {
    return step_cols() * weight_bits() / 8;
  }
  /// Whether tiles of few rows take two steps in each stage. Asking for half a line of each weight
  /// row at a time would overload L2.
  [[nodiscard]] OCTOMOE_INLINE constexpr bool doubles_steps() const { return weight_bits() == 4; }
  /// A step of activations is this many panels, whose rows are 128 bytes.
  [[nodiscard]] OCTOMOE_INLINE constexpr int panels() const {
    return step_cols() * activation_bytes() / 128;
  }
  [[nodiscard]] OCTOMOE_INLINE constexpr ColumnOrder order() const {
    return {expands() ? step_cols() / 4 : 2, weight_bits() == 4};
  }
};

}  // namespace octomoe::cuda::sorted
