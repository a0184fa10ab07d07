#include "cuda/formats/nvfp4.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/four_bit_bf16.cuh"
#include "cuda/stream/launch.cuh"

template struct octomoe::cuda::stream::Kernels<octomoe::core::Nvfp4, octomoe::cuda::Arch::sm90>;

namespace octomoe::cuda::sm90 {

template <>
void gemm<core::Nvfp4>(const Queue& queue, const GemmParams& params) {
  launch_gemm<FourBitBf16Tiles<core::Nvfp4>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
