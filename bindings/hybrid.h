// `_native.run_hybrid`.
#pragma once

#include <nanobind/nanobind.h>

namespace octomoe::python {

void define_hybrid(nanobind::module_& module);

}  // namespace octomoe::python
