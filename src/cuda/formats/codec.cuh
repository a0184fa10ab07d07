// How the fast kernels expand a format's codes, exactly and in registers.
//
// A dot product ignores the order of its terms. So a lane takes 16 consecutive bytes of a row and
// pairs their codes as is cheapest, the activations are put in that order, and no weight is
// repacked.
//
// Each format's file specialises Codec, with
//
//   scale_type(given)    the type of its scales, as a constant if it has only one
//   Scales<kRows>        convert() turns scales into what ToBf16 takes, and rest(row) is the factor
//                        that the row's sums then still lack. Four-bit formats' scales pass through
//                        widen() first, as they are read.
//   ToBf16<kZeros>       made from a scale and a zero point; pair(words, i) is two scaled weights
//   unscaled(words, i, offset)   with 8 bits or more: two weights, for scaling their sum instead
//   ToFp8<kRows>         with four bits, if they can meet FP8 activations: see
//                        sm90/tiles/four_bit_fp8.cuh
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/layer.h"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/ptxas.cuh"
#include "cuda/rows/octet.cuh"

namespace octomoe::cuda {

template <class F>
struct Codec;

/// `kZeros` is whether the matrix has zero points of its own.
template <class F, bool kZeros>
using Expander = Codec<F>::template ToBf16<kZeros>;

template <class F, int kRows>
using ScaleConverter = Codec<F>::template Scales<kRows>;

template <class F>
concept HasGlobalScale = requires { requires F::kGlobalScale; };

/// Pair `index` of a lane's BF16 activations, in the order in which the codes come. Four-bit codes
/// interleave: a pair is columns c and c + 4.
template <bool kInterleaves>
__device__ __forceinline__ std::uint32_t pair_as_coded(const std::uint32_t* pairs, int index) {
  if (!kInterleaves) return pairs[index];
  const int first = index / 4 * 4 + index % 4 / 2;
  return __byte_perm(pairs[first], pairs[first + 2], index % 2 == 0 ? 0x5410 : 0x7632);
}

inline constexpr std::uint32_t kTopBits = 0x88888888;  ///< Of a word's four-bit codes.

/// The FP8 values of codes 4 * half to 4 * half + 3 of a word, which are negative if their top bit
/// is set. prmt has room for eight bytes, and gives 0 for the other eight codes if no byte has its
/// top bit set. So the negative values, whose last bits must be 0, are kept halved.
__device__ __forceinline__ std::uint32_t look_up_codes(uint2 positive, uint2 halved_negative,
                                                       std::uint32_t word, int half) {
  const auto look_up = [&](uint2 table, std::uint32_t codes) {
    return prmt(table.x, table.y, half == 0 ? codes : high_half_by_dp2a(codes));
  };
  return shift_left_by_imad<1>(look_up(halved_negative, word ^ kTopBits)) + look_up(positive, word);
}

/// core::scale_from_bits without a branch. Bits above the scale's own are ignored.
__device__ __forceinline__ float scale_from_word(std::uint32_t bits, DType type) {
  const bool e8m0 = type == DType::e8m0;
  const std::uint32_t moved = type == DType::bf16 ? bits << 16 : e8m0 ? bits << 24 >> 1 : bits;
  const float half = core::fp16_to_float(static_cast<std::uint16_t>(bits));
  const float value = __uint_as_float(max(moved, e8m0 ? __float_as_uint(0x1p-127F) : 0U));
  return type == DType::fp16 ? half : value;
}

template <DType kType>
struct ScaleType {
  static constexpr DType kValue = kType;
  using Bits =
      std::conditional_t<kType == DType::fp32, std::uint32_t,
                         std::conditional_t<kType == DType::e8m0, std::uint8_t, std::uint16_t>>;
};

/// Calls visit(an object of that ScaleType).
template <class Visit>
__device__ __forceinline__ void visit_scale_type(DType type, Visit visit) {
  if (type == DType::bf16) {
    visit(ScaleType<DType::bf16>{});
  } else if (type == DType::fp16) {
    visit(ScaleType<DType::fp16>{});
  } else if (type == DType::fp32) {
    visit(ScaleType<DType::fp32>{});
  } else {
    visit(ScaleType<DType::e8m0>{});
  }
}

}  // namespace octomoe::cuda
