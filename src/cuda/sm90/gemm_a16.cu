#include "cuda/sm90/a16_tiles.cuh"
#include "cuda/sm90/gemm.cuh"

namespace octomoe::cuda::sm90 {

void gemm_a16(const Queue& queue, const GemmParams& params) {
  core::visit_format(params.arithmetic.format, [&]<class F>(F) {
    if constexpr (F::kZero != 0) {
      if (params.layer.down.zeros.data != nullptr) return gemm<A16Tiles<F, true>>(queue, params);
    }
    if constexpr (F::kBits < 32) gemm<A16Tiles<F, false>>(queue, params);
  });
}

}  // namespace octomoe::cuda::sm90
