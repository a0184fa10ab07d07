// Ctrl-C during a long call.
#pragma once

#include <nanobind/nanobind.h>

namespace octomoe::python {

/// Runs Python's pending signal handlers, and throws what they raise, such as KeyboardInterrupt.
inline void handle_signals() {
  const nanobind::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

}  // namespace octomoe::python
