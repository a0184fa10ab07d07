// One call of a Hybrid. Eager and captured calls queue the same work, and differ in who runs the
// host's part: the caller at once, or the server at each replay.
#include <functional>
#include <tuple>

#include "api/dispatch.h"
#include "api/hybrid/eager.h"
#include "api/hybrid/job.h"
#include "api/hybrid/server.h"
#include "api/internal.h"
#include "core/checks/batch.h"

namespace octomoe::api {
namespace {

/// FP32, in the shape of `out`.
Tensor sums_like(const Tensor& out, const Scratch& allocate) {
  Tensor sums = out;
  sums.dtype = DType::fp32;
  std::int64_t elements = 1;
  for (int axis = out.rank - 1; axis >= 0; --axis) {
    sums.stride[axis] = elements;
    elements *= out.shape[axis];
  }
  sums.data = allocate(elements * sizeof(float)).data;
  return sums;
}

Mailbox::Lane lane_of(const HybridCall& call, Device device, const core::Link& link,
                      const Context& context) {
  if (!call.is_captured) return {.device = device, .stream = context.stream};
  // An engine may capture a graph for each layer and size, and give them all one workspace.
  if (call.shared_workspace != nullptr) {
    return {.device = device, .is_captured = true, .workspace = call.shared_workspace};
  }
  return {device, true, context.stream, link.capture_id(device, context)};
}

}  // namespace

void run_hybrid(const HybridCall& call, const Context& context) {
  const Experts* gpu = call.gpu_experts;
  const Device device = gpu != nullptr ? gpu->device() : call.x.device;
  core::Layer layer = call.host.experts->layer();
  layer.device = device;
  core::CallChecks checks("Hybrid", layer, call.x, call.out, core::kValueTypes, call.options);
  const core::Batch batch = checks.with_ids(call.ids, call.weights);
  if (batch.tokens == 0) return;

  Tensor workspace;
  Tensor sums;
  const auto allocate = [&] {
    if (gpu == nullptr) return;
    const std::size_t bytes = gpu->workspace_bytes(batch.tokens, batch.top_k);
    workspace = call.workspace(bytes);
    std::ignore = checks.workspace(workspace, bytes);
    sums = sums_like(call.out, call.gpu_sums);
  };
  // In a graph a post must have its collect, so whatever can be refused comes first. An eager call
  // posts as soon as it can.
  if (call.is_captured) allocate();
  const int max_sms = gpu != nullptr ? gpu->layer().max_sms : 0;
  const core::Link& link = link_for(device);
  const auto job =
      std::make_shared<const HostJob>(call.host, batch, lane_of(call, device, link, context), link);
  const std::shared_ptr<void> service = call.is_captured ? serve(job) : nullptr;
  if (service) link.give_to_graph(service, device, context);

  const auto run_gpu = [&] {
    if (gpu == nullptr) return;
    if (!call.is_captured) allocate();
    const Scratch given = [&](std::size_t /*bytes*/) { return workspace; };
    run(*gpu, call.x, call.ids, call.weights, sums, given, call.options, context);
  };
  const auto collect = [&] {
    const core::Array own{sums.data, layer.hidden(), 1, DType::fp32};
    link.collect(job->collect(gpu != nullptr ? own : batch.add), device, context, max_sms);
  };
  link.post(job->post(), device, context, max_sms);
  if (call.is_captured) {
    run_gpu();
    collect();
  } else {
    const EagerSteps steps{std::ref(run_gpu), std::ref(collect),
                           [&] { link.check(device, context); }};
    run_eagerly(*job, steps, call.host_workspace, call.between_chunks);
  }
}

}  // namespace octomoe::api
