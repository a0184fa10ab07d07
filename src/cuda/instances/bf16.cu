#include "cuda/formats/floats.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/tiles/bf16.cuh"
#include "cuda/stream/launch.cuh"

template struct octomoe::cuda::stream::Kernels<octomoe::core::Bf16, octomoe::cuda::Arch::sm90>;

namespace octomoe::cuda::sm90 {

template <>
void gemm<core::Bf16>(const Queue& queue, const GemmParams& params) {
  launch_gemm<Bf16Tiles>(queue, params);
}

}  // namespace octomoe::cuda::sm90
