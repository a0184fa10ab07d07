#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/bf16.cuh"

namespace octomoe::cuda::sm90 {

void gemm_bf16(const Queue& queue, const GemmParams& params) {
  if (params.layer.down.zeros.data != nullptr) {
    return gemm<Bf16Tiles<core::Uint8, true>>(queue, params);
  }
  switch (params.arithmetic.format) {
    case Format::fp8: return gemm<Bf16Tiles<core::Fp8, false>>(queue, params);
    case Format::int8: return gemm<Bf16Tiles<core::Int8, false>>(queue, params);
    case Format::uint8: return gemm<Bf16Tiles<core::Uint8, false>>(queue, params);
    default: return gemm<Bf16Tiles<core::Bf16, false>>(queue, params);
  }
}

}  // namespace octomoe::cuda::sm90
