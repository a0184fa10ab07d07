// Weights that are plain floats, with no scale.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "octomoe/weight.h"

namespace octomoe::core {

template <Format kName, DType kType>
struct FloatFormat {
  static constexpr Format kFormat = kName;
  static constexpr DType kStorage = kType;
  static constexpr int kBits = 8 * size_bytes(kType);
  static constexpr bool kScaled = false;
  static constexpr int kZero = 0;
  static constexpr bool kTakesA8 = false;

  OCTOMOE_INLINE static float decode(const std::uint8_t* row, int col) {
    return load_float(row, kType, col);
  }
};

using Bf16 = FloatFormat<Format::bf16, DType::bf16>;
using Fp16 = FloatFormat<Format::fp16, DType::fp16>;
using Fp32 = FloatFormat<Format::fp32, DType::fp32>;

}  // namespace octomoe::core
