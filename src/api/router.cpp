#include "octomoe/router.h"

#include "api/dispatch.h"
#include "core/checks/routing.h"

namespace octomoe {

Router::Router(std::int64_t top_k, const RouterOptions& options)
    : top_k_(core::check_router(top_k, options)), options_(options) {}

void Router::operator()(const Tensor& logits, const Tensor& ids, const Tensor& weights,
                        const Context& context) const {
  constexpr const char* kCall = "router";
  const core::Argument scores(kCall, "logits", logits, core::kFloatTypes);
  core::Routing routing = core::check_routing(kCall, *this, scores);
  const auto output = [&](const core::Argument& argument) {
    argument.on(logits.device, "logits").per_token(scores, {top_k_}, "top_k values");
    argument.apart_from(scores);
    return argument.writable_rows();
  };
  const core::Argument chosen(kCall, "ids", ids, {DType::int32});
  const core::Argument factors(kCall, "weights", weights, {DType::fp32});
  routing.ids = output(chosen);
  routing.weights = output(factors);
  chosen.apart_from(factors);
  if (routing.tokens > 0) api::backend_for(logits.device).route(routing, logits.device, context);
}

bool try_logits(const Tensor& x, const Tensor& weight, const Tensor& logits,
                const Context& context) {
  constexpr const char* kCall = "logits";
  const core::Argument rows(kCall, "x", x, core::kFloatTypes);
  const core::Argument matrix(kCall, "weight", weight, core::kFloatTypes);
  const core::Argument out(kCall, "logits", logits, core::kValueTypes);
  if (x.rank != 2) rows.fail_shape("must be [tokens, hidden].");
  if (weight.rank != 2 || matrix.last() != rows.last()) {
    matrix.fail_shape("must be [experts, ", rows.last(), "].");
  }
  matrix.on(x.device, "x");
  out.on(x.device, "x").shaped({x.shape[0], weight.shape[0]}, "[tokens, experts]");
  out.apart_from(rows);
  out.apart_from(matrix);
  const core::Projection job{
      .x = rows.rows(),
      .weight = matrix.rows(),
      .logits = out.writable_rows(),
      .tokens = core::in_range(kCall, "tokens", x.shape[0], 0, core::kMaxSlots),
      .experts = core::in_range(kCall, "experts", weight.shape[0], 1, core::kMaxExperts),
      .hidden = core::in_range(kCall, "hidden", rows.last(), 1, core::kMaxSize)};
  return job.tokens > 0 && api::backend_for(x.device).try_project(job, x.device, context);
}

}  // namespace octomoe
