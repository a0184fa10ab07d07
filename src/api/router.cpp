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

}  // namespace octomoe
