#include "cuda/backend.h"

#include "cuda/general/pipeline.h"
#include "cuda/ops/ops.h"
#include "cuda/plan.h"
#include "cuda/runtime.h"
#include "cuda/sm90/pipeline.h"
#include "cuda/stream/pipeline.h"

namespace octomoe::cuda {
namespace {

class CudaBackend final : public core::Backend {
 public:
  [[nodiscard]] core::Choice plan(const core::Layer& layer, int tokens, int top_k,
                                  const Tuning& tuning) const override {
    return cuda::plan(layer, describe(layer.device), tokens, top_k, tuning);
  }

  [[nodiscard]] std::size_t workspace_bytes(const core::Layer& layer, int tokens,
                                            int top_k) const override {
    return cuda::workspace_bytes(layer, describe(layer.device), tokens, top_k);
  }

  void run(const core::Layer& layer, const core::Batch& batch, const core::Choice& choice,
           std::byte* workspace, const Context& context) const override {
    const Queue queue(layer.device, context, layer.max_sms);
    switch (static_cast<Pipeline>(choice.variant)) {
      case Pipeline::stream: return stream::run(queue, layer, batch, workspace);
      case Pipeline::general: return general::run(queue, layer, batch, workspace);
      case Pipeline::staged: return general::run_staged(queue, layer, batch, workspace);
      case Pipeline::wgmma: return sm90::run(queue, layer, batch, choice, workspace);
    }
  }

  void route(const core::Routing& routing, Device device, const Context& context) const override {
    cuda::route(Queue(device, context, routing.max_sms), routing);
  }

  [[nodiscard]] bool try_project(const core::Projection& job, Device device,
                                 const Context& context) const override {
    return cuda::try_project(Queue(device, context), job);
  }

  void assign(const core::Grouping& grouping, Device device,
              const Context& context) const override {
    cuda::assign(Queue(device, context, grouping.max_sms), grouping);
  }

  void sort(const core::Sorting& job, Device device, const Context& context) const override {
    cuda::sort(Queue(device, context), job);
  }

  void quantize(const core::Quantization& job, Device device,
                const Context& context) const override {
    cuda::quantize(Queue(device, context), job);
  }

  void dequantize(const core::Matrix& matrix, int experts, float* out, Device device,
                  const Context& context) const override {
    cuda::dequantize(Queue(device, context), matrix, experts, out);
  }

  void send(const core::Copies& copies, Device device, const Context& context) const override {
    cuda::send(Queue(device, context), copies);
  }

  void read_probe(const std::byte* data, std::size_t bytes, Device device,
                  const Context& context) const override {
    cuda::read_probe(Queue(device, context), data, bytes);
  }
};

}  // namespace

bool built() { return true; }

const core::Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace octomoe::cuda
