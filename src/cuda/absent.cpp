// Stands in for the CUDA back end in a build without nvcc.
#include "cuda/backend.h"
#include "octomoe/error.h"

namespace octomoe::cuda {
namespace {

[[noreturn]] void refuse() {
  throw ValueError(
      "the tensors are on a CUDA device, but this build of octomoe has only the CPU back end. "
      "Reinstall it with CUDA 13's nvcc on PATH.");
}

}  // namespace

bool built() { return false; }

const core::Backend& backend() { refuse(); }
const core::Link& link() { refuse(); }

}  // namespace octomoe::cuda
