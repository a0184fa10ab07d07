#include "cuda/sm90/a8_tiles.cuh"
#include "cuda/sm90/gemm.cuh"

namespace octomoe::cuda::sm90 {

void gemm_a8(const Queue& queue, const GemmParams& params) {
  if (params.arithmetic.format == Format::int8) return gemm<A8Tiles<Format::int8>>(queue, params);
  gemm<A8Tiles<Format::fp8>>(queue, params);
}

}  // namespace octomoe::cuda::sm90
