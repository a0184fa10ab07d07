// AVX-512 in FP32.
#include <cstdint>

#include "cpu/avx512/vectors.h"
#include "cpu/isa.h"
#include "cpu/vector/fp32.h"

namespace octomoe::cpu {
namespace {

struct Avx512 : Avx512Vectors {
  static constexpr int kStreamInputs = 6;
  static constexpr int kStreamRows[] = {4, 4, 4, 4, 4, 4};

  using Bytes = std::int8_t __attribute__((vector_size(64)));
  static OCTOMOE_INLINE Bytes shuffle(Bytes table, Bytes index) {
    return core::bit_cast<Bytes>(
        _mm512_shuffle_epi8(core::bit_cast<__m512i>(table), core::bit_cast<__m512i>(index)));
  }

  static OCTOMOE_INLINE Vector set_group(Vector vector, int group, const float& value) {
    return _mm512_mask_mov_ps(vector, 0xFU << 4 * group, _mm512_set1_ps(value));
  }
};

}  // namespace

const Engine kAvx512 = fp32_engine<Avx512>("cpu_avx512", 12);

std::uint32_t read_avx512(const std::byte* data, std::size_t bytes) {
  return read_bytes<Avx512>(data, bytes);
}

}  // namespace octomoe::cpu
