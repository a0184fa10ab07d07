#include "cuda/formats/int4.cuh"
#include "cuda/general/staged/gemm.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Int4, Arch::sm80>;
template void general::staged::gemm<core::Int4>(const Queue&, general::staged::Params, int);

}  // namespace octomoe::cuda
