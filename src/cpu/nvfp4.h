// NVFP4's scales, looked up by their byte. With one for every 16 weights, converting each alone
// would be a large part of decoding.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace octomoe::cpu {

struct Nvfp4Tables {
  /// Each code's value times the scale, which BF16 holds exactly.
  alignas(64) std::uint16_t products[256][16] = {};
  float scales[256] = {};

  consteval Nvfp4Tables() {
    constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (int byte = 0; byte < 256; ++byte) {
      const int exponent = byte >> 3 & 15;
      const int steps = exponent == 0 ? byte % 8 : (8 + byte % 8) << (exponent - 1);
      const float scale = static_cast<float>(steps) * (byte < 128 ? 0x1p-9F : -0x1p-9F);
      const bool is_nan = byte % 128 == 127;
      scales[byte] = is_nan ? std::numeric_limits<float>::quiet_NaN() : scale;
      for (int code = 0; code < 16; ++code) {
        const float product = kMagnitudes[code % 8] * (code < 8 ? scale : -scale);
        products[byte][code] = is_nan ? 0x7FC0 : std::bit_cast<std::uint32_t>(product) >> 16U;
      }
    }
  }
};

inline constexpr Nvfp4Tables kNvfp4;

}  // namespace octomoe::cpu
