// A vector of each format's codes as FP32, exactly, on top of an instruction set's own loads:
//
//   Vector, Words, kLanes      FP32 lanes, and as many 32-bit integers
//   widen(pointer)             kLanes integers of 8 or 16 bits, as Words
//   nibbles(bytes)             kLanes nibbles, low first, each in the low bits of a word
//   from_fp16(bytes)           kLanes FP16 values
//   from_fp8(bytes)            kLanes FP8 values, divided by kFp8Factor
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/formats/table.h"

namespace octomoe::cpu {

template <class Isa, class F>
struct Decoder {
  using Vector = Isa::Vector;
  using Words = Isa::Words;

  /// What the decoded values are too small by.
  static constexpr float kFactor = std::is_same_v<F, core::Fp8> ? Isa::kFp8Factor : 1;

  static constexpr int bytes(int cols) { return F::kBits == 4 ? cols / 2 : cols * (F::kBits / 8); }

  static OCTOMOE_INLINE Vector decode(const std::uint8_t* codes, float zero) {
    if constexpr (F::kZero != 0) return raw(codes) - zero;
    return raw(codes);
  }

  /// Decodes fewer than kLanes codes. The other lanes are zero, whatever the zero point.
  static Vector decode_part(const std::uint8_t* codes, int count, float zero) {
    alignas(4) std::uint8_t padded[bytes(Isa::kLanes)] = {};
    std::memcpy(padded, codes, bytes(count));
    const Vector all = decode(padded, zero);
    Vector part = {};
    std::memcpy(&part, &all, count * sizeof(float));
    return part;
  }

 private:
  static OCTOMOE_INLINE Vector to_floats(Words words) {
    return __builtin_convertvector(words, Vector);
  }

  static OCTOMOE_INLINE Vector raw(const std::uint8_t* codes) {
    if constexpr (std::is_same_v<F, core::Fp8>) {
      return Isa::from_fp8(codes);
    } else if constexpr (std::is_same_v<F, core::Fp16>) {
      return Isa::from_fp16(codes);
    } else if constexpr (std::is_same_v<F, core::Bf16>) {
      return core::bit_cast<Vector>(Isa::widen(reinterpret_cast<const std::uint16_t*>(codes))
                                    << 16);
    } else if constexpr (std::is_same_v<F, core::Fp32>) {
      Vector vector;
      std::memcpy(&vector, codes, sizeof(vector));
      return vector;
    } else if constexpr (std::is_same_v<F, core::Int8>) {
      return to_floats(Isa::widen(reinterpret_cast<const std::int8_t*>(codes)));
    } else if constexpr (std::is_same_v<F, core::Uint8>) {
      return to_floats(Isa::widen(codes));
    } else if constexpr (std::is_same_v<F, core::Int4>) {
      return to_floats(Isa::nibbles(codes) & 15);
    } else {
      static_assert(std::is_same_v<F, core::Mxfp4>);
      // Read as if normal, the two subnormal codes give 0.5 and 0.75. The second form is their true
      // value, and for every normal code the first is the smaller.
      const Words words = Isa::nibbles(codes);
      const auto normal = core::bit_cast<Vector>(((words & 7) << 22) + (126 << 23));
      const Vector subnormal = 2 * normal - 1;
      return core::bit_cast<Vector>(core::bit_cast<Words>(subnormal < normal ? subnormal : normal) |
                                    (words & 8) << 28);
    }
  }
};

}  // namespace octomoe::cpu
