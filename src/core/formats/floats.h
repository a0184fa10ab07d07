// Weights that are plain floats, with no scale.
#pragma once

#include <cstdint>

#include "core/element.h"

namespace octomoe::core {

template <DType kType>
struct FloatFormat {
  static constexpr DType kStorage = kType;
  static constexpr int kBits = 8 * size_bytes(kType);
  static constexpr bool kScaled = false;
  static constexpr int kZero = 0;

  OCTOMOE_INLINE static float decode(const std::uint8_t* row, int col) {
    return load_float(row, kType, col);
  }
};

using Bf16 = FloatFormat<DType::bf16>;
using Fp16 = FloatFormat<DType::fp16>;
using Fp32 = FloatFormat<DType::fp32>;

}  // namespace octomoe::core
