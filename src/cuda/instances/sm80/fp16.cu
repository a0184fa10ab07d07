#include "cuda/formats/floats.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Fp16, Arch::sm80>;

}  // namespace octomoe::cuda
