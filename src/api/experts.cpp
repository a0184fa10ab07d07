// A call flows once through check, plan and launch, the last in chunks of tokens.
#include "octomoe/experts.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "api/dispatch.h"
#include "api/internal.h"
#include "core/arena.h"
#include "core/checks/batch.h"
#include "core/checks/layer.h"
#include "reference/reference.h"

namespace octomoe {
namespace {

/// The start of every workspace, where `moe` and `grouped` keep a chunk's routing.
struct RoutingScratch {
  core::Array ids;
  core::Array weights;

  RoutingScratch(core::Arena& arena, int tokens, int top_k) {
    const int slots = std::min(tokens * top_k, core::kMaxChunkSlots);
    ids = {arena.take<std::int32_t>(slots), top_k, 1, DType::int32};
    weights = {arena.take<float>(slots), top_k, 1, DType::fp32};
  }
};

std::size_t bytes_needed(const core::Layer& layer, int tokens, int top_k) {
  if (tokens == 0) return 0;
  core::Arena arena;
  const RoutingScratch measured(arena, tokens, top_k);
  return core::Arena::kAlignment + arena.used_bytes() +
         api::backend_for(layer.device).workspace_bytes(layer, tokens, top_k);
}

std::vector<Tuning> checked(std::vector<Tuning> tuning) {
  for (const Tuning& entry : tuning)
    core::check_batch_size("Experts: tuning", entry.tokens, entry.top_k);
  return tuning;
}

/// prepare(chunk, scratch) comes before each chunk runs, and may give it its ids and weights, or
/// return the routing that is to write them.
template <class Prepare>
void launch(const core::Layer& layer, const Tuning& tuning, const core::Batch& batch,
            std::byte* workspace, const Context& context, Prepare prepare) {
  if (batch.tokens == 0) return;
  const core::Backend& backend = api::backend_for(layer.device);
  const core::Choice choice = backend.plan(layer, batch.tokens, batch.top_k, tuning);
  core::Arena arena(workspace);
  const RoutingScratch scratch(arena, batch.tokens, batch.top_k);

  for (int first = 0; first < batch.tokens;) {
    if (first > 0 && context.between_chunks != nullptr) context.between_chunks();
    // NOLINTNEXTLINE(misc-const-correctness): not every `prepare` changes it.
    core::Batch chunk = batch.chunk(first, std::min(choice.chunk_tokens, batch.tokens - first));
    const std::optional<core::Routing> routing = prepare(chunk, scratch);
    first += chunk.tokens;
    std::byte* rest = workspace + arena.used_bytes();
    routing ? backend.run_routed(layer, *routing, chunk, choice, rest, context)
            : backend.run(layer, chunk, choice, rest, context);
  }
}

std::byte* checked_workspace(const core::CallChecks& checks, const api::Scratch& scratch,
                             const core::Layer& layer, const core::Batch& batch) {
  const std::size_t bytes = bytes_needed(layer, batch.tokens, batch.top_k);
  return checks.workspace(scratch(bytes), bytes);
}

api::Scratch given(const Tensor& workspace) {
  return [&](std::size_t /*bytes*/) { return workspace; };
}

}  // namespace

Experts::Experts(const Weight& gate_up, const Weight& down, const ExpertsOptions& options)
    : layer_(std::make_shared<core::Layer>(core::check_layer(gate_up, down, options))),
      tuning_(checked(options.tuning)) {}

Experts::Experts(const Weight& gate, const Weight& up, const Weight& down,
                 const ExpertsOptions& options)
    : layer_(std::make_shared<core::Layer>(core::check_layer(gate, up, down, options))),
      tuning_(checked(options.tuning)) {}

void Experts::operator()(const Tensor& x, const Tensor& ids, const Tensor& weights,
                         const Tensor& out, const Tensor& workspace, const CallOptions& options,
                         const Context& context) const {
  api::run(*this, x, ids, weights, out, given(workspace), options, context);
}

void Experts::grouped(const Tensor& x, const std::optional<Tensor>& starts, const Tensor& counts,
                      const Tensor& out, const Tensor& workspace,
                      const std::optional<Tensor>& x_scale, const Context& context) const {
  api::run_grouped(*this, x, starts, counts, out, given(workspace), x_scale, context);
}

std::size_t Experts::workspace_bytes(std::int64_t tokens, std::int64_t top_k) const {
  const int count = core::check_batch_size("Experts.workspace_bytes", tokens, top_k);
  return bytes_needed(*layer_, count, static_cast<int>(top_k));
}

Plan Experts::explain(std::int64_t tokens, std::int64_t top_k) const {
  const int count = core::check_batch_size("Experts.explain", tokens, top_k);
  const core::Choice choice =
      api::backend_for(device()).plan(*layer_, std::max(count, 1), static_cast<int>(top_k),
                                      tuning_for(count, static_cast<int>(top_k)));
  return {.kernel = choice.kernel,
          .precision = choice.precision,
          .workspace_bytes = workspace_bytes(tokens, top_k),
          .chunk_tokens = std::min(choice.chunk_tokens, count),
          .reason = choice.reason,
          .choices = choice.tuning};
}

Tuning Experts::tuning_for(int tokens, int top_k) const {
  const auto distance = [&](const Tuning& entry) {
    return std::pair(entry.top_k != top_k, std::abs(entry.tokens - tokens));
  };
  const auto nearest = std::ranges::min_element(tuning_, {}, distance);
  return nearest != tuning_.end() && nearest->top_k == top_k ? *nearest : Tuning{};
}

int Experts::experts() const { return layer_->experts(); }
int Experts::hidden() const { return layer_->hidden(); }
int Experts::intermediate() const { return layer_->intermediate(); }
Device Experts::device() const { return layer_->device; }

void moe(const Tensor& x, const Tensor& logits, const Router& router, const Experts& experts,
         const Tensor& out, const Tensor& workspace, const CallOptions& options,
         const Context& context) {
  api::run_routed(experts, x, logits, router, out, given(workspace), options, context);
}

void api::run(const Experts& experts, const Tensor& x, const Tensor& ids, const Tensor& weights,
              const Tensor& out, const Scratch& scratch, const CallOptions& options,
              const Context& context) {
  const core::Layer& layer = experts.layer();
  core::CallChecks checks("experts", layer, x, out, core::kValueTypes, options);
  const core::Batch batch = checks.with_ids(ids, weights);
  launch(layer, experts.tuning_for(batch.tokens, batch.top_k), batch,
         checked_workspace(checks, scratch, layer, batch), context,
         [](const core::Batch&, const RoutingScratch&) { return std::nullopt; });
}

void api::run_routed(const Experts& experts, const Tensor& x, const Tensor& logits,
                     const Router& router, const Tensor& out, const Scratch& scratch,
                     const CallOptions& options, const Context& context) {
  const core::Layer& layer = experts.layer();
  core::CallChecks checks("moe", layer, x, out, core::kValueTypes, options);
  core::Routing routing;
  const core::Batch batch = checks.with_logits(logits, router, routing);
  launch(layer, experts.tuning_for(batch.tokens, batch.top_k), batch,
         checked_workspace(checks, scratch, layer, batch), context,
         [&](core::Batch& chunk, const RoutingScratch& routed) {
           core::Routing step = routing;
           step.tokens = chunk.tokens;
           step.max_sms = layer.max_sms;
           step.precedes_experts = true;
           step.logits = routing.logits.from_row(chunk.first_token);
           step.padding = routing.padding.from_row(chunk.first_token);
           step.ids_copy = routing.ids_copy.from_row(chunk.first_token);
           step.ids = chunk.ids = routed.ids;
           step.weights = chunk.weights = routed.weights;
           return step;
         });
}

void api::run_grouped(const Experts& experts, const Tensor& x, const std::optional<Tensor>& starts,
                      const Tensor& counts, const Tensor& out, const Scratch& scratch,
                      const std::optional<Tensor>& x_scale, const Context& context) {
  core::Layer layer = experts.layer();
  layer.subset = {.map = {}, .first = 0, .total = experts.experts(), .count = experts.experts()};
  const CallOptions options{.x_scale = x_scale};
  core::CallChecks checks("grouped", layer, x, out, core::kValueTypes, options);
  core::Grouping grouping;
  const core::Batch batch = checks.with_groups(starts, counts, grouping);
  launch(layer, {}, batch, checked_workspace(checks, scratch, layer, batch), context,
         [&](core::Batch& chunk, const RoutingScratch& routed) {
           grouping.first_row = chunk.first_token;
           grouping.rows = chunk.tokens;
           grouping.max_sms = layer.max_sms;
           grouping.ids = chunk.ids = routed.ids;
           grouping.weights = chunk.weights = routed.weights;
           api::backend_for(layer.device).assign(grouping, layer.device, context);
           return std::nullopt;
         });
}

void api::check_call(const char* call, const Experts& experts, Device device, const Tensor& x,
                     const Tensor& ids, const Tensor& weights, const Tensor& out,
                     const CallOptions& options, const std::optional<Tensor>& workspace,
                     std::size_t workspace_bytes) {
  core::Layer layer = experts.layer();
  layer.device = device;
  core::CallChecks checks(call, layer, x, out, core::kValueTypes, options);
  checks.with_ids(ids, weights);
  if (workspace) std::ignore = checks.workspace(*workspace, workspace_bytes);
}

void reference(const Experts& experts, const Tensor& x, const Tensor& ids, const Tensor& weights,
               const Tensor& out, const CallOptions& options, const Context& context) {
  if (experts.device().kind != DeviceKind::cpu) {
    core::refuse("reference", "experts", "is on ", core::text(experts.device()),
                 ", but must be on the CPU.");
  }
  core::CallChecks checks("reference", experts.layer(), x, out, {DType::fp64}, options);
  oracle::run(experts.layer(), checks.with_ids(ids, weights), context);
}

}  // namespace octomoe
