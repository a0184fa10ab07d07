// A call's scratch memory: the caller's tensor, or for None, PyTorch's allocator's.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "dlpack.h"

namespace octomoe::python {

/// PyTorch's CUDA allocator caches, and knows streams and graphs. Its CPU allocator would fault in
/// fresh pages at every call, so each thread keeps its largest buffer between calls.
class Workspace {
 public:
  Workspace(nb::handle given, const char* call, Device device) : device_(device) {
    if (!given.is_none()) given_ = torch().view(given, call, "workspace");
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    if (own_ && device_.kind == DeviceKind::cpu) kept() = std::move(own_);
  }

  /// An api::Scratch, for one use. It needs no interpreter lock.
  Tensor operator()(std::size_t bytes) {
    if (given_) return *given_;
    const auto size = static_cast<std::int64_t>(bytes);
    if (device_.kind == DeviceKind::cpu) own_ = std::move(kept());
    if (!own_ || own_->tensor.shape[0] < size) own_ = torch().allocate(device_, size);
    return Tensor::contiguous(own_->tensor.data, DType::uint8, {size}, device_);
  }

 private:
  /// Empty during a call, so that a call within it, as from a signal's handler, gets its own.
  static Allocation& kept() {
    thread_local Allocation memory;
    return memory;
  }

  Device device_;
  std::optional<Tensor> given_;
  Allocation own_;
};

}  // namespace octomoe::python
