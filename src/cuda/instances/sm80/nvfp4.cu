#include "cuda/formats/nvfp4.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Nvfp4, Arch::sm80>;

}  // namespace octomoe::cuda
