#include "cuda/formats/int8.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/eight_bit_bf16.cuh"
#include "cuda/stream/launch.cuh"

template struct octomoe::cuda::stream::Kernels<octomoe::core::Uint8, octomoe::cuda::Arch::sm90>;

namespace octomoe::cuda::sm90 {

template <>
void gemm<core::Uint8>(const Queue& queue, const GemmParams& params) {
  if (params.layer.down.zeros.data != nullptr)
    return launch_gemm<EightBitBf16Tiles<core::Uint8, true>>(queue, params);
  launch_gemm<EightBitBf16Tiles<core::Uint8>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
