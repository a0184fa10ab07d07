// The compiler's own vector types, for any CPU.
#include <cstdint>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/vector/fp32.h"

namespace octomoe::cpu {
namespace {

struct Portable {
  using Vector = Float4;
  using Words = std::int32_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kStreamInputs = 2;
  static constexpr int kStreamRows[] = {4, 2};
  static constexpr int kMostStreamed = kStreamInputs;
  static constexpr float kFp8Factor = 1;

  template <class Integer>
  static OCTOMOE_INLINE Words widen(const Integer* codes) {
    return Words{codes[0], codes[1], codes[2], codes[3]};
  }

  static OCTOMOE_INLINE Words nibbles(const std::uint8_t* codes) {
    return Words{codes[0], codes[0] >> 4, codes[1], codes[1] >> 4};
  }

  static OCTOMOE_INLINE Vector from_fp16(const std::uint8_t* codes) {
    const auto at = [&](int col) { return core::Fp16::decode(codes, col); };
    return Vector{at(0), at(1), at(2), at(3)};
  }

  static OCTOMOE_INLINE void to_fp16(Vector values, std::uint16_t* halves) {
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = core::float_to_fp16(values[lane]);
  }

  static OCTOMOE_INLINE Vector from_fp8(const std::uint8_t* codes) {
    const Words words = widen(codes);
    // Read as if normal. A subnormal code m / 8 then gives (1 + m / 8) * 2^-7, and the second form
    // is its true value; for every normal code the first form is the smaller.
    const auto normal = core::bit_cast<Vector>(((words & 0x7F) << 20) + (120 << 23));
    const Vector subnormal = 2 * normal - 0x1p-6F;
    const auto magnitude = core::bit_cast<Words>(subnormal < normal ? subnormal : normal);
    return core::bit_cast<Vector>(magnitude | (words & 0x80) << 24);
  }

  static OCTOMOE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

  static OCTOMOE_INLINE Float4 sum_each(Vector a, Vector b, Vector c, Vector d) {
    const auto sum = [](Vector v) { return (v[0] + v[1]) + (v[2] + v[3]); };
    return Float4{sum(a), sum(b), sum(c), sum(d)};
  }
};

}  // namespace

const Engine kPortable = fp32_engine<Portable>("cpu_portable", 2);

std::uint32_t read_portable(const std::byte* data, std::size_t bytes) {
  return read_bytes<Portable>(data, bytes);
}

}  // namespace octomoe::cpu
