#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/scaled.cuh"

namespace octomoe::cuda::sm90 {

void gemm_scaled(const Queue& queue, const GemmParams& params) {
  switch (params.arithmetic.format) {
    case Format::fp16: return gemm<ScaledTiles<Format::fp16>>(queue, params);
    case Format::int8: return gemm<ScaledTiles<Format::int8>>(queue, params);
    default: return gemm<ScaledTiles<Format::fp8>>(queue, params);
  }
}

}  // namespace octomoe::cuda::sm90
