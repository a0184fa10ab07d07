#include "cuda/formats/mxfp4.cuh"
#include "cuda/general/staged/gemm.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Mxfp4, Arch::sm80>;
template void general::staged::gemm<core::Mxfp4>(const Queue&, general::staged::Params, int);

}  // namespace octomoe::cuda
