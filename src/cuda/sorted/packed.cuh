// Partial results in a byte each, for narrow experts with 8-bit activations. There the results of a
// long batch outgrow L2, and are most of the layer's traffic.
//
//   row    | partial_stride codes | a BF16 scale for each 32 codes | unused |
//   code   128 + its value / scale, rounded to the nearest
//
// A scale covers what one lane of the wide tile holds of 128 outputs: every fourth pair. On
// Gaussian values that adds an error of 0.6%, beside the 4% to 5% of the activations.
#pragma once

#include "cuda/rows/octet.cuh"
#include "cuda/sorted/params.h"

namespace octomoe::cuda::sorted {

/// `col` is where an octet would start among 16-bit partial results.
class PackedRow {
 public:
  __device__ __forceinline__ PackedRow(const Buffers& buffers, int row)
      : start_(reinterpret_cast<std::uint8_t*>(buffers.partials +
                                               std::int64_t{row} * buffers.partial_stride)),
        cols_(buffers.partial_stride) {}

  /// A lane's octets of two runs lie together, so that it stores 16 bytes at a time.
  __device__ __forceinline__ std::uint8_t* codes(unsigned col) const {
    return start_ + (col / 64 * 64 + col / 8 % 4 * 16 + col / kPartialRun % 2 * 8);
  }
  __device__ __forceinline__ std::uint16_t* scale(unsigned col) const {
    return reinterpret_cast<std::uint16_t*>(start_ + cols_) +
           (col / kTileOutputs * 8 + col / 8 % 4 * 2 + col / kHalfOutputs % 2);
  }

 private:
  std::uint8_t* start_;
  int cols_;
};

/// Added to a small number, this rounds it, and leaves its code in the low byte.
inline constexpr float kCodeOffset = 0x1p23F + 128;

/// For the values under one scale: add() all, choose_scale(), and then pack() them.
class Packer {
 public:
  __device__ __forceinline__ void add(float value) {
    // A NaN has no code, so it must spoil the scale.
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest_) : "f"(fabsf(value)));
  }

  /// The bits of a float that is also a BF16. They are cut, which the divisor leaves room for.
  __device__ __forceinline__ std::uint32_t choose_scale() {
    const std::uint32_t bits = __float_as_uint(largest_ * (1 / 126.4F)) & 0xFFFF0000U;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse_) : "f"(__uint_as_float(bits)));
    return bits;
  }

  __device__ __forceinline__ std::uint32_t pack(float first, float second, float third,
                                                float fourth) const {
    const auto code = [&](float value) {
      return __float_as_uint(fmaf(value, inverse_, kCodeOffset));
    };
    // Multiply-adds, since the logic pipe is the busier. Only the low halves matter.
    const std::uint32_t low = code(second) * 256 + code(first);
    const std::uint32_t high = code(fourth) * 256 + code(third);
    return __byte_perm(low, high, 0x5410);
  }

 private:
  float largest_ = 0x1p-119F;  ///< The scale is then a normal number.
  float inverse_ = 0;
};

/// An octet of them, on its way to the combine.
struct PackedTerm {
  uint2 codes;
  std::uint32_t scale;

  __device__ __forceinline__ void load(const Buffers& buffers, int row, int col) {
    const PackedRow source(buffers, row);
    codes = __ldcs(reinterpret_cast<const uint2*>(source.codes(col)));
    scale = __ldcs(source.scale(col));
  }

  __device__ __forceinline__ void add_to(Octet& sums, float weight) const {
    const float factor = weight * __uint_as_float(scale << 16);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t bits = __byte_perm(i < 4 ? codes.x : codes.y, 0x4B000000, 0x7440 + i % 4);
      sums[i] += factor * (__uint_as_float(bits) - kCodeOffset);
    }
  }
};

}  // namespace octomoe::cuda::sorted
