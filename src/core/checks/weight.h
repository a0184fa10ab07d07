// From a public Weight to a checked Matrix.
#pragma once

#include "core/layer.h"
#include "octomoe/weight.h"

namespace octomoe::core {

struct CheckedWeight {
  Matrix matrix;
  int experts = 0;
  Device device;
  bool scale_per_half = false;  ///< An [experts, 2] scale, described as two blocks of rows.
};

/// `owner` prefixes the names in errors, as in "down.".
CheckedWeight check_weight(const char* call, const char* owner, const Weight& weight);

}  // namespace octomoe::core
