// The CUDA back end's entry points. A build without nvcc links absent.cpp in its place.
#pragma once

#include "core/backend.h"
#include "core/handover.h"

namespace octomoe::cuda {

bool built();

/// These throw ValueError when the back end was not built.
const core::Backend& backend();
const core::Link& link();

}  // namespace octomoe::cuda
