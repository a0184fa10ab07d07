#include "cuda/formats/int4.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Int4, Arch::sm80>;

}  // namespace octomoe::cuda
