#include "cuda/formats/floats.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Bf16, Arch::sm80>;

}  // namespace octomoe::cuda
