#include "cuda/formats/int8.cuh"
#include "cuda/general/staged/gemm.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Uint8, Arch::sm80>;
template void general::staged::gemm<core::Uint8>(const Queue&, general::staged::Params, int);

}  // namespace octomoe::cuda
