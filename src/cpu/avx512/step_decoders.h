// Decoding 128 columns of a row to four vectors of BF16, exactly. The values are the codes less the
// format's default zero point, without their scales.
//
// A format's decoder, if it has one, has
//   columns(part)                 which column each of a vector's values is
//   decode(codes, bytes, parts)   reads only `bytes`, and gives finite values after them
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <type_traits>

#include "cpu/avx512/byte_tables.h"

namespace octomoe::cpu {

inline constexpr int kStepParts = 4;
inline constexpr int kPartCols = 32;
inline constexpr int kStepCols = kStepParts * kPartCols;

using Step = __m512i[kStepParts];
using Shorts = std::int16_t __attribute__((vector_size(64)));

OCTOMOE_INLINE Shorts counting_shorts() {
  return core::bit_cast<Shorts>(table<std::int16_t>([](int index) { return index; }));
}

/// GCC would load it again for each use.
OCTOMOE_INLINE __m512i load_once(const void* address) {
  __m512i line = _mm512_loadu_si512(address);  // NOLINT(misc-const-correctness): asm writes it.
  asm("" : "+v"(line));
  return line;
}

/// Line `index` of `bytes` bytes, with zeros after their end.
OCTOMOE_INLINE __m512i load_line(const std::uint8_t* codes, int bytes, int index) {
  const int left = bytes - index * kLineBytes;
  if (__builtin_constant_p(left) != 0 && left >= kLineBytes) {
    return load_once(codes + index * kLineBytes);
  }
  return _mm512_maskz_loadu_epi8(left > 0 ? first_bits(least(left, kLineBytes)) : 0,
                                 codes + index * kLineBytes);
}

template <class Isa, class Codes>
class StepDecoder {};

template <class Isa>
class StepDecoder<Isa, core::Bf16> {
 public:
  static OCTOMOE_INLINE __m512i columns(int part) {
    return core::bit_cast<__m512i>(counting_shorts() + static_cast<std::int16_t>(part * kPartCols));
  }

  static OCTOMOE_INLINE void decode(const std::uint8_t* codes, int bytes, Step& parts) {
#pragma GCC unroll 4
    for (int part = 0; part < kStepParts; ++part) parts[part] = load_line(codes, bytes, part);
  }
};

template <class Isa, class Codes>
  requires(Codes::kBits == 8)
class StepDecoder<Isa, Codes> {
 public:
  static OCTOMOE_INLINE __m512i columns(int part) {
    const Shorts index = counting_shorts();
    const auto first = static_cast<std::int16_t>(part / 2 * kLineBytes + part % 2 * 8);
    return core::bit_cast<__m512i>(index + (index >> 3 << 3) + first);
  }

  OCTOMOE_INLINE void decode(const std::uint8_t* codes, int bytes, Step& parts) const {
    const __m512i zero = _mm512_set1_epi8(static_cast<char>(Codes::kZero));
    tables_.look_up(load_line(codes, bytes, 0) ^ zero, parts[0], parts[1]);
    tables_.look_up(load_line(codes, bytes, 1) ^ zero, parts[2], parts[3]);
  }

 private:
  ByteTables<Isa, std::conditional_t<Codes::kZero == 0, Codes, core::Int8>> tables_{1};
};

/// A look-up takes the low five bits of each 16. The table repeats, so the fifth does not matter.
template <class Isa, class Codes>
  requires(Codes::kBits == 4)
class StepDecoder<Isa, Codes> {
  using Vector = Isa::Vector;

 public:
  static OCTOMOE_INLINE __m512i columns(int part) {
    return core::bit_cast<__m512i>(counting_shorts() * kStepParts +
                                   static_cast<std::int16_t>(part));
  }

  OCTOMOE_INLINE void decode(const std::uint8_t* codes, int bytes, Step& parts) const {
    const __m512i packed = load_line(codes, bytes, 0);
#pragma GCC unroll 4
    for (int part = 0; part < kStepParts; ++part) {
      parts[part] = _mm512_permutexvar_epi16(_mm512_srli_epi16(packed, 4 * part), table_);
    }
  }

 private:
  static OCTOMOE_INLINE Vector values() {
    if (Codes::kZero == 0)
      return Vector{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return Vector{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  }

  __m512i table_ = narrow(values(), values());
};

}  // namespace octomoe::cpu
