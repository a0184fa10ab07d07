// NVFP4: E2M1 codes, with an E4M3 scale for each 16 columns. A lane's two come as one 16-bit word
// (lane_scales.h). A code times its scale is exact in BF16; the global scale multiplies the sums.
//
//   word     seeeemmm seeeemmm    for the lane's second 16 columns, and for its first
//   BF16x2   each times 2^118, which is finite, and lifts a code to its value times 2^-8
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/formats/e2m1.cuh"

namespace octomoe::cuda {

template <>
struct Codec<core::Nvfp4> {
  __device__ __forceinline__ static DType scale_type(DType) { return DType::bf16; }

  template <int kRows>
  struct Scales {
    __device__ __forceinline__ static std::uint32_t widen(std::uint32_t bits, DType) {
#if __CUDA_ARCH__ >= 900
      const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits, __NV_E4M3));
      return mul_bf16x2(pack_bf16(both.x, both.y), power_bf16x2(118));
#else
      // As in fp8.cuh. Only a NaN code carries into the bit above it, which then fills the
      // exponent.
      const std::uint32_t small = prmt(bits, 0, 0x9180) << 4 & 0x87F087F0U;
      const std::uint32_t both = small + ((small + 0x00100010) & 0x08000800) * 15;
      return mul_bf16x2(mul_bf16x2(both, power_bf16x2(120)), power_bf16x2(118));
#endif
    }
    template <int kCount, class Rescale>
    __device__ __forceinline__ void convert(std::uint32_t (&)[kCount], Rescale) const {}
    __device__ __forceinline__ float rest(int) const { return 0x1p8F; }
  };

  template <bool kZeros>
  class ToBf16 {
   public:
    ToBf16() = default;
    __device__ __forceinline__ ToBf16(std::uint32_t scales, unsigned)
        : scales_(core::bit_cast<__nv_bfloat162>(scales)) {}

    __device__ __forceinline__ std::uint32_t pair(const std::uint32_t* words, int index) const {
      const __nv_bfloat162 scale = index < 8 ? __low2bfloat162(scales_) : __high2bfloat162(scales_);
      return mul_bf16x2(e2m1_pair(words, index), core::bit_cast<std::uint32_t>(scale));
    }

   private:
    __nv_bfloat162 scales_;
  };
};

}  // namespace octomoe::cuda
