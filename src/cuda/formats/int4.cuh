// INT4, with a zero point of 8 or its own. A pair is columns c and c + 4 of a word of eight.
//
//   codes   ........ bbbbaaaa
//   BF16    00000000 0000aaaa    the even column's value times 2^-133
//   BF16    00000000 bbbb0000    16 times the odd column's, in the same unit
//
// The one multiplication that scales such a code also lifts it back into range, so the scale
// carries a large power of two, its row's lift. That is as large as leaves the row's scales finite.
//
// With a zero point of 8, every value is also an E4M3 number. The sums are then kept in units of
// the step's scale, which must cover whole steps.
#pragma once

#include "cuda/formats/codec.cuh"

namespace octomoe::cuda {

template <>
struct Codec<core::Int4> {
  __device__ __forceinline__ static DType scale_type(DType given) { return given; }

  /// Each lane of a quad has its own columns of the same `kRows` rows. A lift only ever falls.
  template <int kRows>
  class Scales {
    static constexpr int kWanted = 133;

   public:
    __device__ __forceinline__ Scales() {
#pragma unroll
      for (std::uint32_t& lift : lifts_) lift = power_bf16x2(127);
    }

    /// Rounding a scale to BF16 does no more harm than rounding the weights, since each row has its
    /// own.
    __device__ __forceinline__ static std::uint32_t widen(std::uint32_t bits, DType type) {
      if (type == DType::bf16) return bits * 0x10001;
      const float value = scale_from_word(bits, type);
      return pack_bf16(value, value);
    }

    /// Scale i is of row i % kRows. The whole warp calls it, and rescale(row, factor) must multiply
    /// that row's sums so far.
    template <int kCount, class Rescale>
    __device__ __forceinline__ void convert(std::uint32_t (&scales)[kCount], Rescale rescale) {
      std::uint32_t lifted[kCount];
      const auto lift = [&] {
#pragma unroll
        for (int i = 0; i < kCount; ++i) lifted[i] = mul_bf16x2(scales[i], lifts_[i % kRows]);
      };
      lift();
      std::uint32_t probes[2] = {lifted[0], lifted[1]};  // Each is finite only if all so far are.
#pragma unroll
      for (int i = 2; i < kCount; ++i) probes[i % 2] = fma_bf16x2(probes[i % 2], 0, lifted[i]);
      if (__any_sync(kAllLanes, (~fma_bf16x2(probes[0], 0, probes[1]) & 0x7F80) == 0))
          [[unlikely]] {
        lower(scales, rescale);
        lift();
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) scales[i] = lifted[i];
    }

    __device__ __forceinline__ float rest(int row) const {
      return __uint_as_float(((kWanted + 254U) << 23) - (lifts_[row] << 16));
    }

   private:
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

  template <bool kZeros>
  class ToBf16 {
   public:
    ToBf16() = default;
    __device__ __forceinline__ ToBf16(std::uint32_t scale, unsigned zero)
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

  template <int kRows>
  class ToFp8 {
   public:
    static constexpr bool kE5m2 = false;
    static constexpr bool kScaleInTable = false;

    __device__ __forceinline__ static std::uint32_t widen(std::uint32_t bits, DType type) {
      return __float_as_uint(scale_from_word(bits, type));
    }

    /// Takes a row's next scale as its unit, and returns what its sums so far must be multiplied
    /// by. So that they stay finite, a scale counts as no less than 2^-90 of the row's largest so
    /// far.
    __device__ __forceinline__ float change_unit(int row, std::uint32_t bits) {
      const float scale = __uint_as_float(bits);
      largest_[row] = fmaxf(largest_[row], fabsf(scale));
      const float least = fmaxf(largest_[row] * 0x1p-90F, core::kLeastScale);
      const float before = units_[row];
      units_[row] = fabsf(scale) < least ? least : scale;
      return __fdividef(before, units_[row]);
    }

    __device__ __forceinline__ float rest(int row) const {
      return largest_[row] == 0 ? 0 * units_[row] : units_[row];
    }

    __device__ __forceinline__ static std::uint32_t look_up(int, std::uint32_t, std::uint32_t word,
                                                            int half) {
      return look_up_codes({0x44403800, 0x4E4C4A48}, {0x65666768, 0x5C606264}, word ^ kTopBits,
                           half);
    }

   private:
    float units_[kRows] = {};
    float largest_[kRows] = {};
  };
};

}  // namespace octomoe::cuda
