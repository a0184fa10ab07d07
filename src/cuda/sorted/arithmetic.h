// What is multiplied, and the shape that this gives a step.
//
// Activations are FP8, INT8 or FP16 under scales of their own, or plain BF16. Weights of
// fewer bits than they have are expanded in registers, from where wgmma can take them.
#pragma once

#include "core/formats/table.h"
#include "core/portable.h"

namespace octomoe::cuda::sorted {

/// Where activations keep each column, so that it meets its weight: see formats/codec.cuh.
struct ColumnOrder {
  int lane_cols;            ///< The consecutive weights that a lane takes.
  int register_cols;        ///< Those in one register. If that is all of them, no column moves.
  bool interleaves_halves;  ///< Whether a register has columns c and c + 4.

  [[nodiscard]] OCTOMOE_INLINE constexpr bool is_natural() const {
    return lane_cols == register_cols;
  }

  [[nodiscard]] OCTOMOE_INLINE constexpr int place(int col) const {
    const int own = col & (lane_cols - 1);
    const int rank = interleaves_halves ? (own & ~7) + own % 4 * 2 + own / 4 % 2 : own;
    const int lane = ((col & lane_cols) != 0 ? 1 : 0) + ((col & 2 * lane_cols) != 0 ? 2 : 0);
    return (col & -4 * lane_cols) + (rank & -register_cols) * 4 + lane * register_cols +
           (rank & (register_cols - 1));
  }
};

struct Arithmetic {
  Format weights;
  Format activations;

  [[nodiscard]] OCTOMOE_INLINE constexpr int weight_bits() const {
    return core::facts_of(weights).bits;
  }
  [[nodiscard]] OCTOMOE_INLINE constexpr int activation_bytes() const {
    return core::facts_of(activations).bits / 8;
  }
  [[nodiscard]] OCTOMOE_INLINE constexpr bool a8() const { return activation_bytes() == 1; }
  [[nodiscard]] OCTOMOE_INLINE constexpr bool four_bit() const { return weight_bits() == 4; }
  [[nodiscard]] OCTOMOE_INLINE constexpr bool expands() const { return weights != activations; }
  /// Whether each row of activations has a scale for each step.
  [[nodiscard]] OCTOMOE_INLINE constexpr bool scales_rows() const {
    return activations != Format::bf16 && !expands();
  }
  /// Whether it has one in all. h is then stored in BF16, and quantised between two launches of the
  /// GEMM.
  [[nodiscard]] OCTOMOE_INLINE constexpr bool scales_whole_rows() const {
    return a8() && expands();
  }
  /// Whether the weights' scales multiply the sums of whole blocks of rows.
  [[nodiscard]] OCTOMOE_INLINE constexpr bool scales_blocks() const { return a8() && !expands(); }
  [[nodiscard]] OCTOMOE_INLINE constexpr int step_cols() const {
    return a8() || four_bit() ? 128 : 64;
  }
  /// Of one weight row in a step: 64 or 128.
  [[nodiscard]] OCTOMOE_INLINE constexpr int weight_bytes() const {
    return step_cols() * weight_bits() / 8;
  }
  /// A step of activations is this many panels, whose rows are 128 bytes.
  [[nodiscard]] OCTOMOE_INLINE constexpr int panels() const {
    return step_cols() * activation_bytes() / 128;
  }
  [[nodiscard]] OCTOMOE_INLINE constexpr ColumnOrder order() const {
    const int register_cols = 4 / activation_bytes();
    return {expands() ? step_cols() / 4 : register_cols, register_cols, four_bit() && !a8()};
  }
};

}  // namespace octomoe::cuda::sorted
