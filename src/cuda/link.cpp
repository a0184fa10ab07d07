// A GPU's side of the hand-over to experts on the host.
#include <memory>
#include <tuple>

#include "cuda/backend.h"
#include "cuda/ops/ops.h"
#include "cuda/runtime.h"
#include "octomoe/error.h"

namespace octomoe::cuda {
namespace {

struct Capture {
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;

  Capture(Device device, const Context& context) {
    const Queue queue(device, context);
    cudaStreamCaptureStatus status{};
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(context.stream), &status, &id, &graph),
          "asking for the graph that is being captured");
    if (status != cudaStreamCaptureStatusActive) {
      throw DeviceError("CUDA has given up the capture of this graph, after an earlier error.");
    }
  }
};

class CudaLink final : public core::Link {
 public:
  [[nodiscard]] std::byte* allocate(std::size_t bytes, Device device) const override {
    const Queue queue(device, {});
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "leaving the capture's rules");
    void* memory = nullptr;
    const cudaError_t status =
        cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "returning to the capture's rules");
    cuda::check(status, "pinning host memory for a Hybrid's inputs and sums");
    return static_cast<std::byte*>(memory);
  }

  void post(const core::Post& job, Device device, const Context& context,
            int max_sms) const override {
    cuda::post(Queue(device, context, max_sms), job);
  }

  void collect(const core::Collect& job, Device device, const Context& context,
               int max_sms) const override {
    cuda::collect(Queue(device, context, max_sms), job);
  }

  void check(Device device, const Context& context) const override {
    const Queue queue(device, context);
    const cudaError_t status = cudaStreamQuery(static_cast<cudaStream_t>(context.stream));
    if (status != cudaErrorNotReady) cuda::check(status, "waiting for a Hybrid's inputs");
  }

  [[nodiscard]] std::uint64_t capture_id(Device device, const Context& context) const override {
    return Capture(device, context).id;
  }

  void give_to_graph(const std::shared_ptr<void>& object, Device device,
                     const Context& context) const override {
    using Kept = std::shared_ptr<void>;
    const Queue queue(device, context);
    const Capture capture(device, context);
    auto kept = std::make_unique<Kept>(object);
    const auto release = [](void* given) { delete static_cast<Kept*>(given); };
    cudaUserObject_t owner = nullptr;
    cuda::check(
        cudaUserObjectCreate(&owner, kept.get(), release, 1, cudaUserObjectNoDestructorSync),
        "making an object for the graph");
    std::ignore = kept.release();
    cuda::check(cudaGraphRetainUserObject(capture.graph, owner, 1, cudaGraphUserObjectMove),
                "giving an object to the graph");
  }
};

}  // namespace

const core::Link& link() {
  static const CudaLink instance;
  return instance;
}

}  // namespace octomoe::cuda
