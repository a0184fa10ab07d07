#include "cuda/formats/int4.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/four_bit_bf16.cuh"

namespace octomoe::cuda::sm90 {

template void launch_gemm<FourBitBf16Tiles<core::Int4, true>>(const Queue&, const GemmParams&);

}  // namespace octomoe::cuda::sm90
