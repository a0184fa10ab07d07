// Vectors of FP32 values, and moving arrays of them to and from the other floating-point types.
//
// The templates in this folder take an Isa, which has
//   Vector, Words, kLanes      FP32 lanes, and as many 32-bit integers
//   widen(pointer)             kLanes integers of 8 or 16 bits, as Words
//   nibbles(bytes)             kLanes nibbles, low first, each in the low bits of a word
//   from_fp16(bytes)           kLanes FP16 values; to_fp16(vector, pointer) is the reverse
//   from_fp8(bytes)            kLanes FP8 values, divided by kFp8Factor
//   read_fp8(bytes, n, out)    optional: some of n FP8 values, undivided and with NaN; how many
//   multiply_add(a, b, c)      a * b + c
//   sum_each(a, b, c, d)       the four sums of their lanes
// Each file of kernels has an Isa type of its own, and all else here is always inlined, so that the
// linker cannot give one file's instructions to another.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/element.h"

namespace octomoe::cpu {

using Float4 = float __attribute__((vector_size(16)));

OCTOMOE_INLINE int least(int a, int b) { return a < b ? a : b; }

template <class Isa>
struct Floats {
  using Vector = Isa::Vector;
  using Words = Isa::Words;
  static constexpr int kLanes = Isa::kLanes;

  static OCTOMOE_INLINE Vector all(float value) { return value - Vector{}; }
  static OCTOMOE_INLINE Words bits(Vector vector) { return core::bit_cast<Words>(vector); }
  static OCTOMOE_INLINE Vector of_bits(Words words) { return core::bit_cast<Vector>(words); }
  static OCTOMOE_INLINE Vector magnitude(Vector vector) {
    return of_bits(bits(vector) & INT32_MAX);
  }

  /// This and at_least keep a NaN in `value`.
  static OCTOMOE_INLINE Vector at_most(Vector value, float limit) {
    return all(limit) < value ? all(limit) : value;
  }
  static OCTOMOE_INLINE Vector at_least(Vector value, float limit) {
    return all(limit) > value ? all(limit) : value;
  }

  static OCTOMOE_INLINE Vector load(const void* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof(vector));
    return vector;
  }
  static OCTOMOE_INLINE void store(void* target, Vector vector) {
    std::memcpy(target, &vector, sizeof(vector));
  }

  static OCTOMOE_INLINE void transpose(Vector (&rows)[kLanes]) { swap_corners<kLanes / 2>(rows); }

  /// Reads `count` elements, `stride` apart, from `first`.
  [[gnu::noinline]] static void read(const void* first, DType dtype, std::int64_t stride, int count,
                                     float* values) {
    int at = 0;
    const auto by_vectors = [&](auto decode) {
      const auto* bytes = static_cast<const std::uint8_t*>(first);
      const int size = core::size_bytes(dtype);
      for (; stride == 1 && at + kLanes <= count; at += kLanes) {
        store(values + at, decode(bytes + at * size));
      }
    };
    if (dtype == DType::fp32) by_vectors([](const std::uint8_t* from) { return load(from); });
    if (dtype == DType::bf16) by_vectors([](const std::uint8_t* from) { return from_bf16(from); });
    if (dtype == DType::fp16) by_vectors([](auto from) { return Isa::from_fp16(from); });
    if (dtype == DType::fp8) {
      if constexpr (requires { &Isa::read_fp8; }) {
        if (stride == 1) at = Isa::read_fp8(static_cast<const std::uint8_t*>(first), count, values);
      }
      by_vectors([](const std::uint8_t* from) {
        const Vector value = Isa::from_fp8(from) * Isa::kFp8Factor;
        return magnitude(value) > core::kFp8Max ? all(NAN) : value;
      });
    }
    if (dtype == DType::e8m0) {
      by_vectors([](const std::uint8_t* from) { return from_e8m0(Isa::widen(from)); });
    }
    for (; at < count; ++at) values[at] = core::load_float(first, dtype, at * stride);
  }

  /// Writes `count` elements of BF16, FP16 or FP32.
  static void write(const float* values, int count, void* first, DType dtype) {
    auto* halves = static_cast<std::uint16_t*>(first);
    int at = 0;
    for (; at + kLanes <= count; at += kLanes) {
      const Vector vector = load(values + at);
      if (dtype == DType::fp32) store(static_cast<float*>(first) + at, vector);
      if (dtype == DType::fp16) Isa::to_fp16(vector, halves + at);
      if (dtype == DType::bf16) to_bf16(vector, halves + at);
    }
    for (; at < count; ++at) core::store_float(first, dtype, at, values[at]);
  }

  static OCTOMOE_INLINE Vector from_bf16(const std::uint8_t* bytes) {
    return of_bits(Isa::widen(reinterpret_cast<const std::uint16_t*>(bytes)) << 16);
  }

  /// Codes 0 and 255 also need a bit of the fraction, to be 2^-127 and NaN.
  static OCTOMOE_INLINE Vector from_e8m0(Words codes) {
    return of_bits(codes << 23 | ((((codes + 1) & 0xFE) == 0) & 0x400000));
  }

 private:
  static OCTOMOE_INLINE void to_bf16(Vector vector, std::uint16_t* halves) {
    // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent attribute from an alias.
    typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
    const Words words = bits(magnitude(vector) <= INFINITY ? vector : all(NAN));
    const Halves rounded =
        __builtin_convertvector((words + 0x7FFF + (words >> 16 & 1)) >> 16, Halves);
    std::memcpy(halves, &rounded, sizeof(rounded));
  }

  /// Swaps the off-diagonal corners of every square of 2 * kSide, and then of each smaller one.
  template <int kSide>
  static OCTOMOE_INLINE void swap_corners(Vector (&rows)[kLanes]) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if ((row & kSide) == 0) {
        swap_lanes<kSide>(rows[row], rows[row | kSide], std::make_integer_sequence<int, kLanes>());
      }
    }
    if constexpr (kSide > 1) swap_corners<kSide / 2>(rows);
  }

  template <int kSide, int... kLane>
  static OCTOMOE_INLINE void swap_lanes(Vector& upper, Vector& lower,
                                        std::integer_sequence<int, kLane...> /*lanes*/) {
    const Vector a = upper;
    const Vector b = lower;
    upper =
        __builtin_shufflevector(a, b, ((kLane & kSide) != 0 ? kLanes + kLane - kSide : kLane)...);
    lower =
        __builtin_shufflevector(a, b, ((kLane & kSide) != 0 ? kLanes + kLane : kLane + kSide)...);
  }
};

}  // namespace octomoe::cpu
