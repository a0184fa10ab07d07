#include "cuda/formats/int4.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/four_bit_bf16.cuh"
#include "cuda/sm90/tiles/four_bit_fp8.cuh"
#include "cuda/stream/launch.cuh"

template struct octomoe::cuda::stream::Kernels<octomoe::core::Int4, octomoe::cuda::Arch::sm90>;

namespace octomoe::cuda::sm90 {

// These compile side by side with this file.
extern template void launch_gemm<FourBitFp8Tiles<core::Int4>>(const Queue&, const GemmParams&);
extern template void launch_gemm<FourBitBf16Tiles<core::Int4, true>>(const Queue&,
                                                                     const GemmParams&);

template <>
void gemm<core::Int4>(const Queue& queue, const GemmParams& params) {
  if (params.arithmetic.a8()) return launch_gemm<FourBitFp8Tiles<core::Int4>>(queue, params);
  if (params.layer.down.zeros.data != nullptr)
    return launch_gemm<FourBitBf16Tiles<core::Int4, true>>(queue, params);
  launch_gemm<FourBitBf16Tiles<core::Int4>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
