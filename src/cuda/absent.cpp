// Stands in for the CUDA back end in a build without nvcc.
#include "cuda/backend.h"
#include "octomoe/error.h"

namespace octomoe::cuda {

bool built() { return false; }

const core::Backend& backend() {
  throw ValueError(
      "the tensors are on a CUDA device, but this build of octomoe has only the CPU back end. "
      "Reinstall it with CUDA 13's nvcc on PATH.");
}

}  // namespace octomoe::cuda
