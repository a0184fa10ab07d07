#include "cuda/formats/int8.cuh"
#include "cuda/stream/launch.cuh"

namespace octomoe::cuda {

template struct stream::Kernels<core::Uint8, Arch::sm80>;

}  // namespace octomoe::cuda
