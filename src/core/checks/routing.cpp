#include "core/checks/routing.h"

#include <cmath>

#include "core/layer.h"

namespace octomoe::core {

int check_router(std::int64_t top_k, const RouterOptions& options) {
  constexpr const char* kCall = "Router";
  in_range(kCall, "groups", options.groups, 1, kMaxExperts);
  in_range(kCall, "top_groups", options.top_groups, 1, options.groups);
  if (!std::isfinite(options.scale)) {
    refuse(kCall, "scale", "is ", options.scale, ", but must be finite.");
  }
  if (options.bias) {
    const Argument bias(kCall, "bias", *options.bias, kFloatTypes);
    if (bias->rank != 1) bias.fail_shape("must be [experts].");
  }
  return in_range(kCall, "top_k", top_k, 1, kMaxTopK);
}

Routing check_routing(const char* call, const Router& router, const Argument& logits) {
  const RouterOptions& options = router.options();
  if (logits->rank < 1 || logits.last() < 1 || logits.last() > kMaxExperts) {
    logits.fail_shape("must be [..., experts], with 1 to ", kMaxExperts, " experts.");
  }
  const std::int64_t experts = logits.last();
  if (experts % options.groups != 0) {
    logits.fail_shape("groups=", options.groups, " must divide the number of experts.");
  }
  const std::int64_t eligible = experts / options.groups * options.top_groups;
  if (router.top_k() > eligible) {
    logits.fail_shape("top_k=", router.top_k(), " is more than the ", eligible,
                      " experts to choose from",
                      options.groups > 1 ? join(" in top_groups=", options.top_groups) : "", ".");
  }

  Routing routing;
  routing.tokens = in_range(call, "the number of tokens in logits", logits.row_count(), 0,
                            kMaxSlots / router.top_k());
  routing.logits = logits.rows();
  if (options.bias) {
    routing.bias = Argument(call, "router.bias", *options.bias, kFloatTypes)
                       .on(logits->device, "logits")
                       .shaped({experts}, "[experts] for these logits")
                       .vector();
  }
  routing.experts = static_cast<int>(experts);
  routing.top_k = router.top_k();
  routing.groups = static_cast<int>(options.groups);
  routing.top_groups = static_cast<int>(options.top_groups);
  routing.scale = options.scale;
  routing.score = options.score;
  routing.group_score = options.group_score;
  routing.renormalize = options.renormalize;
  return routing;
}

Projection check_projection(const char* call, const Tensor& x, const Tensor& weight,
                            const std::optional<Tensor>& bias, const Tensor& logits) {
  const Argument rows(call, "x", x, kFloatTypes);
  const Argument matrix(call, "weight", weight, kFloatTypes);
  const Argument out(call, "logits", logits, kValueTypes);
  if (x.rank != 2) rows.fail_shape("must be [tokens, hidden].");
  if (weight.rank != 2 || matrix.last() != rows.last()) {
    matrix.fail_shape("must be [experts, ", rows.last(), "].");
  }
  matrix.on(x.device, "x");
  out.on(x.device, "x").shaped({x.shape[0], weight.shape[0]}, "[tokens, experts]");
  out.apart_from(rows);
  out.apart_from(matrix);
  return {.x = rows.rows(),
          .weight = matrix.rows(),
          .bias = bias ? Argument(call, "bias", *bias, kFloatTypes)
                             .on(x.device, "x")
                             .shaped({weight.shape[0]}, "[experts]")
                             .vector()
                       : Array{},
          .logits = out.writable_rows(),
          .tokens = in_range(call, "tokens", x.shape[0], 0, kMaxSlots),
          .experts = in_range(call, "experts", weight.shape[0], 1, kMaxExperts),
          .hidden = in_range(call, "hidden", rows.last(), 1, kMaxSize)};
}

}  // namespace octomoe::core
