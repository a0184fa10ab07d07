// The Isa of vector/floats.h for AVX-512 F, BW, DQ and VL. Each file derives its own type from it.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/vector/floats.h"

namespace octomoe::cpu {

struct Avx512Vectors {
  using Vector = float __attribute__((vector_size(64)));
  using Words = std::int32_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;
  static constexpr float kFp8Factor = 256;

  /// Through FP16, as in the AVX2 kernels. GCC 12 warns falsely of unmasked conversions.
  static OCTOMOE_INLINE Vector from_fp8(const std::uint8_t* codes) {
    const __m256i extended = _mm256_cvtepi8_epi16(_mm_loadu_epi8(codes));
    return _mm512_maskz_cvtph_ps(
        0xFFFF, _mm256_and_si256(_mm256_slli_epi16(extended, 7), _mm256_set1_epi16(~0x4000)));
  }

  static OCTOMOE_INLINE Vector from_fp16(const std::uint8_t* codes) {
    return _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_epi16(codes));
  }

  static OCTOMOE_INLINE void to_fp16(Vector values, std::uint16_t* halves) {
    _mm256_storeu_epi16(halves, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
  }

  static OCTOMOE_INLINE Words widen(const std::uint8_t* codes) {
    return core::bit_cast<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_loadu_epi8(codes)));
  }
  static OCTOMOE_INLINE Words widen(const std::int8_t* codes) {
    return core::bit_cast<Words>(_mm512_maskz_cvtepi8_epi32(0xFFFF, _mm_loadu_epi8(codes)));
  }
  static OCTOMOE_INLINE Words widen(const std::uint16_t* codes) {
    return core::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_epi16(codes)));
  }

  static OCTOMOE_INLINE Words nibbles(const std::uint8_t* codes) {
    const __m128i bytes = _mm_loadu_si64(codes);
    return core::bit_cast<Words>(
        _mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_unpacklo_epi8(bytes, _mm_srli_epi16(bytes, 4))));
  }

  static OCTOMOE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm512_fmadd_ps(a, b, c);
  }

  static OCTOMOE_INLINE Float4 sum_each(Vector a, Vector b, Vector c, Vector d) {
    const auto fold = [](Vector x, Vector y) __attribute__((always_inline)) -> Vector {
      return _mm512_shuffle_ps(x, y, 0x88) + _mm512_shuffle_ps(x, y, 0xDD);
    };
    const Vector quarters = fold(fold(a, b), fold(c, d));
    const auto halves = __builtin_shufflevector(quarters, quarters, 0, 1, 2, 3, 4, 5, 6, 7) +
                        __builtin_shufflevector(quarters, quarters, 8, 9, 10, 11, 12, 13, 14, 15);
    return __builtin_shufflevector(halves, halves, 0, 1, 2, 3) +
           __builtin_shufflevector(halves, halves, 4, 5, 6, 7);
  }
};

}  // namespace octomoe::cpu
