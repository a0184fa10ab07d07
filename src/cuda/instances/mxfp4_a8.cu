#include "cuda/formats/mxfp4.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/four_bit_fp8.cuh"

namespace octomoe::cuda::sm90 {

template void launch_gemm<FourBitFp8Tiles<core::Mxfp4>>(const Queue&, const GemmParams&);

}  // namespace octomoe::cuda::sm90
