// How many OpenMP threads a call may use.
#pragma once

#include "octomoe/tensor.h"

namespace octomoe::core {

/// What `context` asks for, but 1 in a forked child, where the parent's OpenMP team would hang.
int thread_count(const Context& context);

}  // namespace octomoe::core
