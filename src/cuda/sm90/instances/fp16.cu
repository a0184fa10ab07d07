#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/scaled.cuh"

namespace octomoe::cuda::sm90 {

template <>
void gemm<core::Fp16>(const Queue& queue, const GemmParams& params) {
  launch_gemm<ScaledTiles<core::Fp16>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
