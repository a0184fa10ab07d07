// From the arguments of Experts to a checked Layer.
#pragma once

#include "core/layer.h"
#include "octomoe/experts.h"

namespace octomoe::core {

Layer check_layer(const Weight& gate_up, const Weight& down, const ExpertsOptions& options);

Layer check_layer(const Weight& gate, const Weight& up, const Weight& down,
                  const ExpertsOptions& options);

}  // namespace octomoe::core
