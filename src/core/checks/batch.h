// From the arguments of one call to a checked Batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/batch.h"
#include "core/checks/argument.h"
#include "core/grouping.h"
#include "core/layer.h"
#include "core/routing.h"
#include "octomoe/experts.h"

namespace octomoe::core {

/// Holds a call's tensors, so that each one checked can be compared with those that are written.
class CallChecks {
 public:
  CallChecks(const char* call, const Layer& layer, const Tensor& x, const Tensor& out,
             DTypes out_types, const CallOptions& options);

  /// Checks a call that brings its own routing.
  Batch with_ids(const Tensor& ids, const Tensor& weights);

  /// Checks a call that routes. The caller points both results at scratch for ids and weights.
  Batch with_logits(const Tensor& logits, const Router& router, Routing& routing);

  /// Checks a call on grouped rows. Without `starts`, x is [experts, capacity, hidden].
  Batch with_groups(const std::optional<Tensor>& starts, const Tensor& counts, Grouping& grouping);

  /// Checks the workspace, after any of the above, and returns its first aligned byte.
  [[nodiscard]] std::byte* workspace(const Tensor& workspace, std::size_t needed_bytes) const;

 private:
  Batch check_common(std::int64_t top_k);
  Rows check_x();
  Array check_x_scale(std::int64_t& gap);
  Array rows_of(const Argument& argument, std::int64_t& gap) const;
  /// Remembers a tensor of the call, after checking its device and that `out` leaves it intact.
  const Argument& keep(const Argument& argument, bool may_be_out = false);

  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): views that last for one call.
  const char* call_;
  const Layer& layer_;
  const CallOptions& options_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  Argument x_;
  Argument out_;
  std::array<std::optional<Argument>, 7> kept_;
  std::size_t kept_count_ = 0;
  bool in_slabs_ = false;  ///< Whether the first axis of x and x_scale may have any stride.
};

/// Checks a workspace's size, which the function `sizer` gives, and returns its first aligned byte.
std::byte* aligned_scratch(const Argument& workspace, std::size_t needed_bytes, const char* sizer);

/// Checks the size of a batch, and returns `tokens`.
int check_batch_size(const char* call, std::int64_t tokens, std::int64_t top_k);

}  // namespace octomoe::core
