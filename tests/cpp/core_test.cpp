// The number formats and arithmetic that every back end shares.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "core/divisor.h"
#include "core/element.h"
#include "core/formats/fp8.h"
#include "core/formats/nvfp4.h"
#include "core/layer.h"
#include "core/routing.h"
#include "cpu/nvfp4.h"

namespace octomoe::core {
namespace {

constexpr int kLargestCode = 0x7E;

float decode(int code) { return fp8_to_float(static_cast<std::uint8_t>(code)); }

TEST(Fp8, EveryCodeHasItsDefinedValue) {
  for (int code = 0; code <= kLargestCode; ++code) {
    const int exponent = code / 8;
    const double value =
        exponent == 0 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, exponent - 10);
    EXPECT_EQ(decode(code), value) << code;
    EXPECT_EQ(decode(code + 0x80), -value) << code;
  }
  EXPECT_TRUE(std::isnan(decode(0x7F)));
  EXPECT_TRUE(std::isnan(decode(0xFF)));
}

TEST(Fp8, RoundsToNearestWithTiesToEven) {
  for (int code = 0; code < kLargestCode; ++code) {
    const float middle = (decode(code) + decode(code + 1)) / 2;
    EXPECT_EQ(float_to_fp8(decode(code)), code);
    EXPECT_EQ(float_to_fp8(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(float_to_fp8(middle), code + code % 2);
    EXPECT_EQ(float_to_fp8(-std::nextafter(middle, kFp8Max)), 0x80 + code + 1);
  }
}

TEST(Fp8, SaturatesAndKeepsNan) {
  EXPECT_EQ(float_to_fp8(1e9F), kLargestCode);
  EXPECT_EQ(float_to_fp8(-INFINITY), 0x80 + kLargestCode);
  EXPECT_TRUE(std::isnan(decode(float_to_fp8(NAN))));
}

TEST(Fp8, TinyMaximaHaveAFiniteInverseScale) {
  for (const float largest : {0.0F, 1e-45F, 1e-37F}) {
    EXPECT_TRUE(std::isfinite(fp8_inverse_scale(fp8_scale(largest)))) << largest;
  }
}

TEST(Bf16, RoundsToNearestWithTiesToEven) {
  EXPECT_EQ(bf16_to_float(float_to_bf16(257.0F)), 256.0F);
  EXPECT_EQ(bf16_to_float(float_to_bf16(259.0F)), 260.0F);
  EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(bit_cast<float>(0x7FFFFFFFU)))));
}

TEST(Divisor, IsExactOverItsRange) {
  for (const int value : {1, 3, 7, 64, 96, 1000, 131071, 2 * kMaxSize - 1, kWholeAxis}) {
    const Divisor divisor(value);
    for (int dividend = 0; dividend <= 4 * kMaxSize; ++dividend) {
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
    }
  }
}

TEST(Rank, OrdersAsKeysDoWithNanLast) {
  std::uint32_t previous = kExcluded;
  for (const float key : {NAN, -INFINITY, -1.0F, -1e-45F, 0.0F, 1e-45F, 1.0F, INFINITY}) {
    EXPECT_GT(rank_of(key), previous) << key;
    previous = rank_of(key);
  }
  EXPECT_EQ(rank_of(-0.0F), rank_of(0.0F));
}

TEST(Nvfp4, TheCpusTablesHoldEveryScaleAndProductExactly) {
  const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  for (int byte = 0; byte < 256; ++byte) {
    const float scale = fp8_to_float(byte);
    EXPECT_TRUE(same(cpu::kNvfp4.scales[byte], scale)) << byte;
    for (std::uint8_t code = 0; code < 16; ++code) {
      const float product = bf16_to_float(cpu::kNvfp4.products[byte][code]);
      EXPECT_TRUE(same(product, Nvfp4::decode(&code, 0) * scale)) << byte << " " << int{code};
    }
  }
}

}  // namespace
}  // namespace octomoe::core
