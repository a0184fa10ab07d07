// Applying scales to weights before their products, for scales that change too often to wait for a
// sum. Each lane of a quad has its own columns of the same rows, and its own scales.
//
// Instruction issue limits the four-bit formats. Their codes are only masked, which leaves them as
// tiny BF16 numbers, and the one multiplication that scales them also lifts them back into range.
#pragma once

#include <cstdint>

#include "cuda/formats/codes.cuh"
#include "cuda/ptx/warp.cuh"

namespace octomoe::cuda {

/// 2^exponent, twice.
__host__ __device__ constexpr std::uint32_t power_bf16x2(int exponent) {
  return (exponent < -126 ? 1U << (exponent + 133) : (exponent + 127U) << 7) * 0x10001U;
}

/// Turns stored scales into what Expander takes, for `kRows` rows.
///
/// A four-bit row's lift is as much as its scales can be multiplied by and stay finite, and only
/// ever falls. Its sums then still lack the factor rest().
template <class F, int kRows>
class Lifts {
  static constexpr bool kMxfp4 = F::kFormat == Format::mxfp4;
  static constexpr int kWanted = kMxfp4 ? 126 : 133;  ///< The exponent that the codes lack.

 public:
  __device__ __forceinline__ Lifts() {
#pragma unroll
    for (std::uint32_t& lift : lifts_) lift = power_bf16x2(kMxfp4 ? 126 : 127);
  }

  /// Scale i is of row i % kRows. The whole warp calls it, and rescale(row, factor) must multiply
  /// that row's sums so far.
  template <int kCount, class Rescale>
  __device__ __forceinline__ void convert(std::uint32_t (&scales)[kCount], DType type,
                                          Rescale rescale) {
    if constexpr (F::kBits != 4) {
#pragma unroll
      for (std::uint32_t& scale : scales) scale = __float_as_uint(scale_from_word(scale, type));
    } else {
      to_pairs(scales, scale_type_of<F>(type));
      std::uint32_t lifted[kCount];
      const auto lift = [&] {
#pragma unroll
        for (int i = 0; i < kCount; ++i) lifted[i] = mul_bf16x2(scales[i], lifts_[i % kRows]);
      };
      lift();
      std::uint32_t probe = lifted[0];
#pragma unroll
      for (int i = 1; i < kCount; ++i) probe = fma_bf16x2(probe, 0, lifted[i]);
      if (__any_sync(kAllLanes, (~probe & 0x7F80) == 0)) [[unlikely]] {
        lower(scales, rescale);
        lift();
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) scales[i] = lifted[i];
    }
  }

  __device__ __forceinline__ float rest(int row) const {
    return F::kBits == 4 ? __uint_as_float(((kWanted + 254U) << 23) - (lifts_[row] << 16)) : 1;
  }

 private:
  /// Rounding a scale to BF16 does no more harm than rounding the weights, provided that each row
  /// has its own, as the four-bit formats' must.
  template <int kCount>
  __device__ __forceinline__ static void to_pairs(std::uint32_t (&scales)[kCount], DType type) {
    const auto each = [&](auto convert) {
#pragma unroll
      for (std::uint32_t& scale : scales) scale = convert(scale);
    };
    const auto twice = [](float value) { return pack_bf16(value, value); };
    if (type == DType::bf16) {
      each([](std::uint32_t bits) { return __byte_perm(bits, 0, 0x1010); });
    } else if (type == DType::fp32) {
      each([&](std::uint32_t bits) { return twice(__uint_as_float(bits)); });
    } else if (type == DType::fp16) {
      each([&](std::uint32_t bits) { return twice(core::fp16_to_float(bits)); });
    } else {
      each([](std::uint32_t bits) { return max(bits % 256 * 0x800080, power_bf16x2(-127)); });
    }
  }

  /// All the exponents here are biased.
  template <int kCount, class Rescale>
  __device__ __forceinline__ void lower(const std::uint32_t (&scales)[kCount], Rescale rescale) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float largest = 0;
#pragma unroll
      for (int i = row; i < kCount; i += kRows) {
        largest = fmaxf(largest, fabsf(__uint_as_float(scales[i] << 16)));
      }
      const int fits = 381 - static_cast<int>(__float_as_uint(max_over_lanes<4>(largest)) >> 23);
      const int before = static_cast<int>(lifts_[row] >> 23);
      const int after = min(before, max(fits, kWanted));  // Any lower, rest() would overflow.
      lifts_[row] = after * 0x800080;
      rescale(row, __int_as_float(max(127 + after - before, 0) << 23));
    }
  }

  std::uint32_t lifts_[kRows];
};

/// Makes weights of a lane's codes that have one scale and zero point. `kZeros` is whether that is
/// the matrix's own. A pair is as in expand_bf16x2.
template <class F, bool kZeros>
class Expander {
 public:
  Expander() = default;
  /// A scale that many rows may share is kept in two parts.
  __device__ __forceinline__ Expander(std::uint32_t scale, unsigned zero)
      : offset_(zero_offset(zero)) {
    const float value = __uint_as_float(scale);
    high_ = pack_bf16(value, value);
    const float rest = value - __uint_as_float(high_ << 16);
    low_ = pack_bf16(rest, rest);
  }

  __device__ __forceinline__ std::uint32_t pair(const std::uint32_t* words, int index) const {
    const std::uint32_t codes = expand_bf16x2<F>(words, index, offset_);
    return fma_bf16x2(codes, high_, mul_bf16x2(codes, low_));
  }

 private:
  std::uint32_t high_;
  std::uint32_t offset_;
  std::uint32_t low_;
};

/// A pair is columns c and c + 4 of an octet, for c = index % 4. Any byte, read as BF16, is its
/// value times 2^-133, so the odd columns stay where they are, as 16 times theirs.
template <bool kZeros>
class Expander<core::Int4, kZeros> {
 public:
  Expander() = default;
  __device__ __forceinline__ Expander(std::uint32_t scale, unsigned zero)
      : scales_{scale, mul_bf16x2(scale, power_bf16x2(-4))} {
    const std::uint32_t offset = zero * 0x10001U | 0x80008000U;
    offsets_[0] = kZeros ? offset : mul_bf16x2(scale, offset);  // Exact, for a zero of 8.
    offsets_[1] = kZeros ? mul_bf16x2(offset, power_bf16x2(4)) : offsets_[0];
  }

  __device__ __forceinline__ std::uint32_t pair(const std::uint32_t* words, int index) const {
    const int odd = index % 2;
    const std::uint32_t codes = words[index / 4] >> index % 4 / 2 * 8 & 0x000F000FU << 4 * odd;
    return kZeros ? mul_bf16x2(add_bf16x2(codes, offsets_[odd]), scales_[odd])
                  : fma_bf16x2(codes, scales_[odd], offsets_[odd]);
  }

 private:
  std::uint32_t scales_[2];
  std::uint32_t offsets_[2];
};

/// It pairs columns as INT4 does. A code's sign in BF16's, and its other bits at the end of the
/// exponent, give its value times 2^-126.
template <>
class Expander<core::Mxfp4, false> {
 public:
  Expander() = default;
  __device__ __forceinline__ Expander(std::uint32_t scale, unsigned) : scale_(scale) {}

  __device__ __forceinline__ std::uint32_t pair(const std::uint32_t* words, int index) const {
    const std::uint32_t word = words[index / 4];
    // This has an odd column's bits in place, and the even one's four places lower.
    const std::uint32_t spread = index % 4 < 2 ? lop3_select(0x01DC01DC, word << 2, word << 8)
                                               : lop3_select(0x01DC01DC, word >> 6, word);
    return mul_bf16x2(spread << (index % 2 == 0 ? 4 : 0) & 0x81C081C0U, scale_);
  }

 private:
  /// The bits of `set` where `mask` is, and of `clear` elsewhere.
  __device__ __forceinline__ static std::uint32_t lop3_select(std::uint32_t mask, std::uint32_t set,
                                                              std::uint32_t clear) {
    asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(set) : "r"(set), "r"(mask), "r"(clear));
    return set;
  }

  std::uint32_t scale_;
};

}  // namespace octomoe::cuda
