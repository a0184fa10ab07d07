// FP8 and INT8 codes to BF16, by tables in registers. It needs BF16 and VBMI.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "cpu/engine.h"
#include "cpu/vector/floats.h"

namespace octomoe::cpu {

/// For `count` from 1 to 64.
OCTOMOE_INLINE std::uint64_t first_bits(int count) { return ~0ULL >> (64 - count); }

/// A vector's worth of make(index).
template <class Element, class Make>
consteval auto table(Make make) {
  std::array<Element, kLineBytes / sizeof(Element)> values = {};
  for (unsigned index = 0; index < values.size(); ++index) values[index] = make(index);
  return values;
}

OCTOMOE_INLINE __m512i narrow(__m512 first, __m512 second) {
  return core::bit_cast<__m512i>(_mm512_cvtne2ps_pbh(second, first));
}

/// The low and high bytes of the values of a byte's 128 magnitudes.
template <class Isa, class Codes>
class ByteTables {
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  using Words = Isa::Words;
  static constexpr bool kInt8 = std::is_same_v<Codes, core::Int8>;

 public:
  OCTOMOE_INLINE explicit ByteTables(float scale) {
    static constexpr auto kLow = table<std::uint8_t>([](int index) { return 2 * index; });
    static constexpr auto kHigh = table<std::uint8_t>([](int index) { return 2 * index + 1; });
    const auto quarter = [&](int first) __attribute__((always_inline)) {
      return narrow(magnitudes(first) * scale, magnitudes(first + 16) * scale);
    };
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const __m512i a = quarter(64 * half);
      const __m512i b = quarter(64 * half + 32);
      low_[half] = _mm512_permutex2var_epi8(a, _mm512_loadu_si512(&kLow), b);
      high_[half] = _mm512_permutex2var_epi8(a, _mm512_loadu_si512(&kHigh), b);
    }
    const std::uint16_t most = core::float_to_bf16(128 * scale);
    most_low_ = _mm512_set1_epi8(static_cast<char>(most));
    most_high_ = _mm512_set1_epi8(static_cast<char>(most >> 8U));
  }

  /// `first` gets the first eight values of each 16 codes, and `second` the others.
  OCTOMOE_INLINE void look_up(__m512i codes, __m512i& first, __m512i& second) const {
    const __m512i size = kInt8 ? _mm512_abs_epi8(codes) : codes;
    // NOLINTNEXTLINE(misc-const-correctness): INT8 changes it.
    __m512i low = _mm512_permutex2var_epi8(low_[0], size, low_[1]);
    __m512i high = _mm512_permutex2var_epi8(high_[0], size, high_[1]);
    if constexpr (kInt8) {  // -128 is beyond the tables.
      const __mmask64 most = _mm512_movepi8_mask(size);
      low = _mm512_mask_mov_epi8(low, most, most_low_);
      high = _mm512_mask_mov_epi8(high, most, most_high_);
    }
    high = _mm512_ternarylogic_epi32(high, codes, _mm512_set1_epi8(-128), 0x78);  // a ^ b & c
    first = _mm512_unpacklo_epi8(low, high);
    second = _mm512_unpackhi_epi8(low, high);
  }

  /// Writes all 64 in their order.
  OCTOMOE_INLINE void decode(__m512i codes, std::uint16_t* values) const {
    __m512i halves[2];
    look_up(_mm512_maskz_permutexvar_epi64(0xFF, _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), codes),
            halves[0], halves[1]);
    _mm512_storeu_si512(values, halves[0]);
    _mm512_storeu_si512(values + 32, halves[1]);
  }

 private:
  /// Sixteen of them, which the compiler works out.
  static OCTOMOE_INLINE Vector magnitudes(int first) {
    const Words codes = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first;
    const Vector whole = __builtin_convertvector(codes, Vector);
    if (kInt8) return whole;
    const Vector normal = codes == 0x7F ? F::all(NAN) : F::of_bits((codes << 20) + (120 << 23));
    return codes < 8 ? whole * 0x1p-9F : normal;
  }

  __m512i low_[2];
  __m512i high_[2];
  __m512i most_low_;
  __m512i most_high_;
};

}  // namespace octomoe::cpu
