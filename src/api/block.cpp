// A whole block in one call: the router's product, the routing, and the routed and shared experts.
#include "core/block.h"

#include "api/dispatch.h"
#include "api/internal.h"
#include "core/arena.h"
#include "core/checks/batch.h"
#include "core/checks/routing.h"

namespace octomoe::api {
namespace {

constexpr const char* kCall = "layer";

struct Buffers {
  float* logits;
  std::int32_t* ids;
  float* weights;
  float* gate_logits;
  std::uint16_t* h;
  float* sums;
  std::byte* workspace;

  Buffers(core::Arena& arena, const core::Layer& layer, const Block& block, int tokens)
      : logits(arena.take<float>(std::int64_t{tokens} * core::kMaxExperts)),
        ids(arena.take<std::int32_t>(std::int64_t{tokens} * block.router.top_k())),
        weights(arena.take<float>(std::int64_t{tokens} * block.router.top_k())),
        gate_logits(arena.take<float>(tokens)),
        h(arena.take<std::uint16_t>(std::int64_t{tokens} * block.shared->intermediate())),
        sums(arena.take<float>(std::int64_t{tokens} * layer.hidden())),
        workspace(arena.take<std::byte>(static_cast<std::int64_t>(
            backend_for(layer.device).workspace_bytes(layer, tokens, block.router.top_k())))) {}
};

void check_shared(const core::Layer& shared, const core::Layer& layer) {
  if (shared.experts() != 1 || shared.hidden() != layer.hidden() || shared.device != layer.device) {
    core::refuse(kCall, "shared", "has ", shared.experts(), " experts of hidden size ",
                 shared.hidden(), " on ", core::text(shared.device), ", but must have one of ",
                 layer.hidden(), " on ", core::text(layer.device), ".");
  }
}

}  // namespace

bool try_block(const Experts& experts, const Block& block, const Tensor& x, const Tensor& out,
               const Scratch& scratch, const Context& context) {
  const CallOptions options{.padding = block.padding};
  const core::Layer& layer = experts.layer();
  const core::Layer& shared = block.shared->layer();
  check_shared(shared, layer);
  core::CallChecks checks(kCall, layer, x, out, core::kValueTypes, options);
  // A shared expert that does not have id 0 adds nothing.
  if (x.rank != 2 || x.shape[0] < 1 || x.shape[0] > core::kMaxBlockTokens || shared.subset.map ||
      shared.subset.first != 0) {
    return false;
  }
  const int tokens = static_cast<int>(x.shape[0]);
  const int top_k = block.router.top_k();
  const core::Backend& backend = backend_for(layer.device);
  const core::Choice choice = backend.plan(layer, tokens, top_k, experts.tuning_for(tokens, top_k));
  if (choice.chunk_tokens < tokens) return false;

  core::Arena measure;
  const Buffers measured(measure, layer, block, tokens);
  const std::size_t bytes = core::Arena::kAlignment + measure.used_bytes();
  core::Arena arena(checks.workspace(scratch(bytes), bytes));
  const Buffers buffers(arena, layer, block, tokens);
  const auto project = [&](const Tensor& weight, const std::optional<Tensor>& bias,
                           const Tensor& into) {
    return core::check_projection(kCall, x, weight, bias, into);
  };
  const auto columns = [&](float* data, DType dtype, std::int64_t count) {
    return Tensor::contiguous(data, dtype, {tokens, count}, layer.device);
  };
  const Tensor logits = columns(buffers.logits, block.logits_dtype, block.router_weight.shape[0]);
  core::Block whole{.router = project(block.router_weight, block.router_bias, logits),
                    .shared_gate = block.shared_gate
                                       ? project(*block.shared_gate, std::nullopt,
                                                 columns(buffers.gate_logits, DType::fp32, 1))
                                       : core::Projection{},
                    .routing = {},
                    .shared = &shared,
                    .shared_out = {buffers.sums, layer.hidden(), 1, DType::fp32},
                    .shared_scale = block.shared_scale,
                    .h = buffers.h};
  core::Batch batch = checks.with_logits(logits, block.router, whole.routing);
  whole.routing.ids = batch.ids = {buffers.ids, top_k, 1, DType::int32};
  whole.routing.weights = batch.weights = {buffers.weights, top_k, 1, DType::fp32};
  if (block.shared_out) {
    const core::Argument apart(kCall, "shared_out", *block.shared_out, core::kValueTypes);
    apart.on(layer.device, "x").shaped({tokens, layer.hidden()}, "[tokens, hidden]");
    whole.shared_out = apart.writable_rows();
  } else {
    batch.add = whole.shared_out;
  }
  return backend.try_block(layer, whole, batch, choice, buffers.workspace, context);
}

}  // namespace octomoe::api
