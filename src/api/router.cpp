#include "octomoe/router.h"

#include "api/dispatch.h"
#include "api/internal.h"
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
  const core::Projection job = core::check_projection("logits", x, weight, std::nullopt, logits);
  return job.tokens > 0 && api::backend_for(x.device).try_project(job, x.device, context);
}

bool api::try_any_logits(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                         const Tensor& logits, bool batch_invariant, const Context& context) {
  core::Projection job = core::check_projection("layer", x, weight, bias, logits);
  job.at_any_size = true;
  job.batch_invariant = batch_invariant;
  return job.tokens == 0 || backend_for(x.device).try_project(job, x.device, context);
}

}  // namespace octomoe
