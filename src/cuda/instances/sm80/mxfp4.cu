#include "cuda/formats/mxfp4.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Mxfp4, Arch::sm80>;

}  // namespace octomoe::cuda
