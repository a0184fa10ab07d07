// A stack of expert matrices, described where it lies.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "octomoe/export.h"
#include "octomoe/tensor.h"

namespace octomoe {

/// The four-bit formats are uint8 [experts, rows, cols / 2], with the even column low.
enum class Format : std::uint8_t { bf16, fp16, fp32, fp8, int8, uint8, int4, mxfp4, nvfp4 };

/// A size or a position, as (rows, columns).
using Extent = std::array<std::int64_t, 2>;

/// A value is `(code - zero) * scale * global_scale`. The tensors are read at each call, never
/// copied.
struct Weight {
  Tensor data;  ///< [experts, rows, cols], with unit stride along cols.
  /// Without `block`: [experts], [experts, 2] (one for each half of a stacked gate_up) or
  /// [experts, rows]. With it: [experts, row blocks, column blocks]. Floats have none.
  std::optional<Tensor> scale{};
  std::optional<Extent> block{};
  /// For uint8 and int4: one for each scale, or for int4 [experts, rows / 2, column blocks] with
  /// the even row low. By default 128 and 8.
  std::optional<Tensor> zero{};
  std::optional<Tensor> bias{};    ///< [experts, rows].
  std::optional<Format> format{};  ///< Inferred from `data` when absent.
  Extent offset{};                 ///< Where a shard starts inside its first scale block.
  /// For nvfp4 alone, which needs it: FP32 [experts], or [experts, 2] for a stacked gate_up.
  std::optional<Tensor> global_scale{};
};

/// Checks `weight` on its own, reading no values, and returns its format.
OCTOMOE_API Format check(const Weight& weight);

/// How `quantize` chooses a block's scale and zero point.
enum class Scaling : std::uint8_t {
  /// For the least squared error, where blocks of one row have four-bit codes. Such an int4 scale
  /// may be negative. Other blocks, and int4 with E8M0 scales, take their extremes.
  search,
  /// The least scale of its type that brings the block within the codes; for nvfp4, the nearest.
  extremes,
};

/// Fills `into.data`, `into.scale` and any `into.zero` from `values` ([experts, rows, cols]; BF16,
/// FP16 or FP32). For nvfp4 `into.global_scale` is read: set it to each expert's largest magnitude
/// over 2688.
OCTOMOE_API void quantize(const Tensor& values, const Weight& into, const Context& context = {},
                          Scaling scaling = Scaling::search);

/// Writes the values of `weight` to `out` ([experts, rows, cols], FP32, contiguous).
/// An [experts, 2] scale or global_scale is read as the first and second half of the rows.
OCTOMOE_API void dequantize(const Weight& weight, const Tensor& out, const Context& context = {});

}  // namespace octomoe
