#include "cuda/formats/fp8.cuh"
#include "cuda/general/staged/gemm.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Fp8, Arch::sm80>;
template void general::staged::gemm<core::Fp8>(const Queue&, general::staged::Params, int);

}  // namespace octomoe::cuda
