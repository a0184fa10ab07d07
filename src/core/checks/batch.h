// From the arguments of one call to a checked Batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/batch.h"
#include "core/checks/argument.h"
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

  /// Checks the workspace, after either of the above, and returns its first aligned byte.
  [[nodiscard]] std::byte* workspace(const Tensor& workspace, std::size_t needed_bytes) const;

 private:
  Batch check_common(std::int64_t top_k);
  Array check_x_scale();
  /// Remembers a tensor of the call, after checking its device and that `out` leaves it intact.
  const Argument& keep(const Argument& argument, bool may_be_out = false);

  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): views that last for one call.
  const char* call_;
  const Layer& layer_;
  const CallOptions& options_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  Argument x_;
  Argument out_;
  std::array<std::optional<Argument>, 6> kept_;
  std::size_t kept_count_ = 0;
};

/// Checks the size of a batch, and returns `tokens`.
int check_batch_size(const char* call, std::int64_t tokens, std::int64_t top_k);

}  // namespace octomoe::core
