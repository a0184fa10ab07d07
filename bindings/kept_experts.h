// A layer that is checked again only when one of its tensors has changed its place, type or shape.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "dlpack.h"
#include "octomoe/experts.h"
#include "specs.h"

namespace octomoe::python {

/// Python's `_native.Experts`. The interpreter's lock guards it.
class KeptExperts {
 public:
  /// Checks nothing yet, so that a pickle opens wherever its tensors land.
  explicit KeptExperts(nb::tuple spec) : spec_(std::move(spec)) {}

  [[nodiscard]] const nb::tuple& spec() const { return spec_; }

  /// The layer as its tensors now are. It lasts even if another thread then finds them changed.
  std::shared_ptr<const Experts> current() {
    std::shared_ptr<const Checked> checked = checked_;
    if (!checked || !std::ranges::all_of(checked->tensors, is_unchanged)) {
      checked = checked_ = std::make_shared<const Checked>(spec_);
    }
    return {checked, &checked->experts};
  }

  /// For the garbage collector, since a parameter may refer back to its layer.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<KeptExperts>(self)->spec_.ptr());
    return 0;
  }

 private:
  struct Checked {
    explicit Checked(nb::handle spec) : experts(to_experts(spec, tensors)) {}

    std::vector<Seen> tensors;  ///< The spec keeps their objects alive.
    Experts experts;
  };

  static bool is_unchanged(const Seen& seen) { return torch().try_view(seen.object) == seen.view; }

  nb::tuple spec_;
  std::shared_ptr<const Checked> checked_;
};

}  // namespace octomoe::python
