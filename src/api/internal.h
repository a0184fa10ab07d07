// What the library exports for the Python package alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "octomoe/experts.h"

namespace octomoe::api {

/// Gives a workspace of that many bytes, once the other arguments have passed their checks.
using Scratch = std::function<Tensor(std::size_t bytes)>;

/// `experts(...)`, `moe` and `grouped`, for a caller that need not ask for the size beforehand.
OCTOMOE_API void run(const Experts& experts, const Tensor& x, const Tensor& ids,
                     const Tensor& weights, const Tensor& out, const Scratch& scratch,
                     const CallOptions& options, const Context& context);
OCTOMOE_API void run_routed(const Experts& experts, const Tensor& x, const Tensor& logits,
                            const Router& router, const Tensor& out, const Scratch& scratch,
                            const CallOptions& options, const Context& context);
OCTOMOE_API void run_grouped(const Experts& experts, const Tensor& x,
                             const std::optional<Tensor>& starts, const Tensor& counts,
                             const Tensor& out, const Scratch& scratch,
                             const std::optional<Tensor>& x_scale, const Context& context);

/// Checks the arguments of `experts(...)`, as if it were called `call` and the experts were on
/// `device`, and runs nothing. Any `workspace` must have `workspace_bytes`.
OCTOMOE_API void check_call(const char* call, const Experts& experts, Device device,
                            const Tensor& x, const Tensor& ids, const Tensor& weights,
                            const Tensor& out, const CallOptions& options,
                            const std::optional<Tensor>& workspace, std::size_t workspace_bytes);

/// Returns when the stream has done all that it was given.
OCTOMOE_API void synchronize(Device device, const Context& context);

/// The stream's later work waits until `flag`, in pinned host memory, is 1. The CPU has no stream,
/// so there the caller waits.
OCTOMOE_API void hold_until(std::uint32_t& flag, Device device, const Context& context);

}  // namespace octomoe::api
