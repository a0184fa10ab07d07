// The exceptions that octomoe throws. Arguments are checked before any output is written.
#pragma once

#include <stdexcept>

#include "octomoe/export.h"

namespace octomoe {

/// An argument has the wrong shape, stride, device or value, or asks for something not built.
struct OCTOMOE_API ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A tensor has the wrong element type.
struct OCTOMOE_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The CUDA driver or runtime refused a request.
struct OCTOMOE_API DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace octomoe
