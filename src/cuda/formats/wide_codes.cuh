// What the formats of 8 bits and more share. A pair is two neighbouring columns.
#pragma once

#include "cuda/formats/codec.cuh"

namespace octomoe::cuda {

/// Bytes 2 * index and the next, each sign-extended to 16 bits.
__device__ __forceinline__ std::uint32_t byte_pair(const std::uint32_t* words, int index) {
  return prmt(words[index / 2], 0, index % 2 == 0 ? 0x9180 : 0xB3A2);
}

/// What Codec::unscaled adds to its codes for this zero point.
__device__ __forceinline__ std::uint32_t zero_offset(unsigned zero) {
  const float offset = static_cast<float>(128 - static_cast<int>(zero));
  return pack_bf16(offset, offset);
}

template <class F>
struct WideCodec {
  __device__ __forceinline__ static DType scale_type(DType given) { return given; }

  template <int kRows>
  struct Scales {
    template <int kCount>
    __device__ __forceinline__ void convert(std::uint32_t (&scales)[kCount], DType type) const {
#pragma unroll
      for (std::uint32_t& scale : scales) scale = __float_as_uint(scale_from_word(scale, type));
    }
    __device__ __forceinline__ float rest(int) const { return 1; }
  };

  template <bool kZeros>
  class ToBf16 {
   public:
    ToBf16() = default;
    /// A scale that many rows may share is kept in two parts.
    __device__ __forceinline__ ToBf16(std::uint32_t scale, unsigned zero)
        : offset_(zero_offset(zero)) {
      const float value = __uint_as_float(scale);
      high_ = pack_bf16(value, value);
      const float rest = value - __uint_as_float(high_ << 16);
      low_ = pack_bf16(rest, rest);
    }

    __device__ __forceinline__ std::uint32_t pair(const std::uint32_t* words, int index) const {
      const std::uint32_t codes = Codec<F>::unscaled(words, index, offset_);
      return fma_bf16x2(codes, high_, mul_bf16x2(codes, low_));
    }

   private:
    std::uint32_t high_;
    std::uint32_t offset_;
    std::uint32_t low_;
  };
};

}  // namespace octomoe::cuda
