// AVX2 with FMA and F16C.
#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/vector/fp32.h"

namespace octomoe::cpu {
namespace {

struct Avx2 {
  using Vector = float __attribute__((vector_size(32)));
  using Words = std::int32_t __attribute__((vector_size(32)));
  using Bytes = std::int8_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8;
  static constexpr int kStreamInputs = 4;
  static constexpr int kStreamRows[] = {4, 4, 2, 2};
  static constexpr float kFp8Factor = 256;

  /// A code shifted into FP16's fields is its value over 256, subnormals included. Unlike a shift
  /// straight to FP32, that needs no denormal operand, which may be slow or flushed to zero.
  static OCTOMOE_INLINE Vector from_fp8(const std::uint8_t* codes) {
    const __m128i extended = _mm_cvtepi8_epi16(_mm_loadu_si64(codes));
    return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(extended, 7), _mm_set1_epi16(~0x4000)));
  }

  static OCTOMOE_INLINE Vector from_fp16(const std::uint8_t* codes) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
  }

  static OCTOMOE_INLINE void to_fp16(Vector values, std::uint16_t* halves) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static OCTOMOE_INLINE Words widen(const std::uint8_t* codes) {
    return core::bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(codes)));
  }
  static OCTOMOE_INLINE Words widen(const std::int8_t* codes) {
    return core::bit_cast<Words>(_mm256_cvtepi8_epi32(_mm_loadu_si64(codes)));
  }
  static OCTOMOE_INLINE Words widen(const std::uint16_t* codes) {
    return core::bit_cast<Words>(
        _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))));
  }

  static OCTOMOE_INLINE Words nibbles(const std::uint8_t* codes) {
    std::int32_t word = 0;
    std::memcpy(&word, codes, sizeof(word));
    return (Words{} + word) >> Words{0, 4, 8, 12, 16, 20, 24, 28};
  }

  static OCTOMOE_INLINE Bytes shuffle(Bytes table, Bytes index) {
    return core::bit_cast<Bytes>(
        _mm256_shuffle_epi8(core::bit_cast<__m256i>(table), core::bit_cast<__m256i>(index)));
  }

  static OCTOMOE_INLINE Words dot_bytes(Bytes a, Bytes b, Bytes c, Bytes d, std::int16_t factor) {
    const auto pairs = [](Bytes u, Bytes s) __attribute__((always_inline)) {
      return _mm256_maddubs_epi16(core::bit_cast<__m256i>(u), core::bit_cast<__m256i>(s));
    };
    return core::bit_cast<Words>(
        _mm256_madd_epi16(_mm256_add_epi16(pairs(a, b), pairs(c, d)), _mm256_set1_epi16(factor)));
  }

  static OCTOMOE_INLINE Vector permute(Vector vector, Words index) {
    return _mm256_permutevar8x32_ps(vector, core::bit_cast<__m256i>(index));
  }

  static OCTOMOE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm256_fmadd_ps(a, b, c);
  }

  static OCTOMOE_INLINE Float4 sum_each(Vector a, Vector b, Vector c, Vector d) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }
};

}  // namespace

const Engine kAvx2 = fp32_engine<Avx2>("cpu_avx2", 5);

std::uint32_t read_avx2(const std::byte* data, std::size_t bytes) {
  return read_bytes<Avx2>(data, bytes);
}

}  // namespace octomoe::cpu
