#include "cuda/formats/floats.cuh"
#include "cuda/general/staged/gemm.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Bf16, Arch::sm80>;
template void general::staged::gemm<core::Bf16>(const Queue&, general::staged::Params, int);

}  // namespace octomoe::cuda
