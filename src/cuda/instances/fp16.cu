#include "cuda/formats/floats.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/scaled.cuh"
#include "cuda/stream/launch.cuh"

template struct octomoe::cuda::stream::Kernels<octomoe::core::Fp16, octomoe::cuda::Arch::sm90>;

namespace octomoe::cuda::sm90 {

template <>
void gemm<core::Fp16>(const Queue& queue, const GemmParams& params) {
  launch_gemm<ScaledTiles<core::Fp16>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
