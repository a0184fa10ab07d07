#include "cuda/formats/fp8.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/eight_bit_bf16.cuh"
#include "cuda/sm90/tiles/scaled.cuh"
#include "cuda/stream/launch.cuh"

template struct octomoe::cuda::stream::Kernels<octomoe::core::Fp8, octomoe::cuda::Arch::sm90>;

namespace octomoe::cuda::sm90 {

template <>
void gemm<core::Fp8>(const Queue& queue, const GemmParams& params) {
  if (params.arithmetic.a8()) return launch_gemm<ScaledTiles<core::Fp8>>(queue, params);
  launch_gemm<EightBitBf16Tiles<core::Fp8>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
