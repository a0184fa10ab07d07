#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/bf16.cuh"

namespace octomoe::cuda::sm90 {

void gemm_four_bit(const Queue& queue, const GemmParams& params) {
  if (params.arithmetic.format == Format::mxfp4) {
    gemm<Bf16Tiles<core::Mxfp4, false>>(queue, params);
  } else if (params.layer.down.zeros.data == nullptr) {
    gemm<Bf16Tiles<core::Int4, false>>(queue, params);
  } else {
    gemm<Bf16Tiles<core::Int4, true>>(queue, params);
  }
}

}  // namespace octomoe::cuda::sm90
