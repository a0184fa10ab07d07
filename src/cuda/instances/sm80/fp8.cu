#include "cuda/formats/fp8.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Fp8, Arch::sm80>;

}  // namespace octomoe::cuda
