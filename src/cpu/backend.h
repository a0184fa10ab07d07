// The CPU back end's entry points.
#pragma once

#include "core/backend.h"
#include "core/handover.h"
#include "octomoe/tensor.h"

namespace octomoe::cpu {

const core::Backend& backend();
const core::Link& link();

/// See octomoe::cpu_isa.
const char* isa_name();

/// See octomoe::cpu_arithmetic_probe.
double arithmetic_probe(Format format, Precision precision, const Context& context);

}  // namespace octomoe::cpu
