// From a Router and its logits to a checked Routing.
#pragma once

#include <cstdint>
#include <optional>

#include "core/checks/argument.h"
#include "core/routing.h"
#include "octomoe/router.h"

namespace octomoe::core {

/// Checks what can be checked without logits, and returns `top_k`.
int check_router(std::int64_t top_k, const RouterOptions& options);

/// Leaves the outputs for the caller to fill in.
Routing check_routing(const char* call, const Router& router, const Argument& logits);

Projection check_projection(const char* call, const Tensor& x, const Tensor& weight,
                            const std::optional<Tensor>& bias, const Tensor& logits);

}  // namespace octomoe::core
