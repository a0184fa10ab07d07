// The CUDA back end's entry points. A build without nvcc links absent.cpp in its place.
#pragma once

#include "core/backend.h"

namespace octomoe::cuda {

bool built();

/// Throws ValueError when the back end was not built.
const core::Backend& backend();

}  // namespace octomoe::cuda
