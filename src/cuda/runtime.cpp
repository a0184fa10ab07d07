#include "cuda/runtime.h"

#include <cudaTypedefs.h>

#include <array>
#include <cstdlib>
#include <limits>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "core/checks/argument.h"
#include "octomoe/error.h"

namespace octomoe::cuda {
namespace {

/// A kernel must opt in to more dynamic shared memory than this.
constexpr std::size_t kDefaultSharedBytes = std::size_t{48} << 10U;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "querying the device");
  return value;
}

Gpu query(Device device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device.index);
  if (major < 8) {
    throw ValueError(core::join("the tensors are on ", core::text(device),
                                ", which has compute capability ", major, ".",
                                attribute(cudaDevAttrComputeCapabilityMinor, device.index),
                                ", but it must be 8.0 (Ampere) or later."));
  }
  return {.arch = major == 9 ? Arch::sm90 : Arch::sm80,
          .sms = attribute(cudaDevAttrMultiProcessorCount, device.index),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.index),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize, device.index),
          // The clock is in kHz, with two transfers a cycle, and the width in bits.
          .bytes_per_s = 2e3 * attribute(cudaDevAttrMemoryClockRate, device.index) *
                         attribute(cudaDevAttrGlobalMemoryBusWidth, device.index) / 8};
}

struct Contexts {
  PFN_cuCtxGetCurrent_v4000 get_current;
  PFN_cuCtxSetCurrent_v4000 set_current;
  PFN_cuCtxGetId_v12000 get_id;
};

const Contexts& contexts() {
  static const Contexts functions{
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent")),
      reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent")),
      reinterpret_cast<PFN_cuCtxGetId_v12000>(driver_function("cuCtxGetId"))};
  return functions;
}

/// Always the most, so that no thread lowers it under another's launch, and once in a context is
/// enough.
void allow_all_shared_memory(const void* kernel, int device) {
  thread_local std::set<std::pair<const void*, unsigned long long>> done;
  unsigned long long context = 0;
  contexts().get_id(nullptr, &context);
  if (done.contains({kernel, context})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)),
        "reserving shared memory");
  done.emplace(kernel, context);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that it does not fail a later call too.
  throw DeviceError(core::join(
      "CUDA failed while ", action, ": ", cudaGetErrorString(status), ".",
      status == cudaErrorInsufficientDriver ? " octomoe needs driver 580 or later." : ""));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "looking up a function of the driver");
  return function;
}

Gpu describe(Device device) {
  thread_local std::map<int, Gpu> known;
  if (!known.contains(device.index)) known.emplace(device.index, query(device));
  Gpu gpu = known.at(device.index);
  const char* value = std::getenv("OCTOMOE_GPU_ISA");  // NOLINT(concurrency-mt-unsafe): only read.
  const std::string_view cap = value != nullptr ? value : "";
  if (!cap.empty() && cap != "sm80" && cap != "sm90") {
    throw ValueError(core::join("OCTOMOE_GPU_ISA is \"", cap, "\", but must be sm80 or sm90."));
  }
  if (cap == "sm80") gpu.arch = Arch::sm80, gpu.shared_bytes = kSm80SharedBytes;
  return gpu;
}

Queue::Queue(Device device, const Context& context, int max_sms)
    : gpu_(describe(device)),
      stream_(static_cast<cudaStream_t>(context.stream)),
      sms_(gpu_.sms),
      max_blocks_(std::numeric_limits<std::int32_t>::max()),
      device_(device.index) {
  // Blocks spread over all free multiprocessors, so only their number can keep some free.
  if (max_sms > 0 && max_sms < sms_) max_blocks_ = sms_ = max_sms;
  CUcontext current = nullptr;
  contexts().get_current(&current);
  int current_device = 0;
  check(cudaGetDevice(&current_device), "reading the current device");
  if (current != nullptr && current_device == device_) return;
  check(cudaSetDevice(device_), "selecting the device");
  replaced_ = current;
}

// NOLINTNEXTLINE(*-exception-escape): the constructor has looked the functions up already.
Queue::~Queue() {
  if (replaced_ != nullptr) contexts().set_current(replaced_);
}

void Queue::launch(const void* kernel, Shape shape, const void* params, bool pdl) const {
  // Under OCTOMOE_GPU_ISA=sm80, this fails as it would on the cards that Hopper stands in for.
  if (std::cmp_greater(shape.shared_bytes, gpu_.shared_bytes))
    check(cudaErrorLaunchOutOfResources, "reserving shared memory");
  if (shape.shared_bytes > kDefaultSharedBytes) allow_all_shared_memory(kernel, device_);
  std::array<cudaLaunchAttribute, 3> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  // An early successor would take the multiprocessors that max_sms keeps free.
  attributes[0].val.programmaticStreamSerializationAllowed = max_blocks_ == sms_ ? 0 : 1;
  // Kernels overlap on a multiprocessor only if they agree on how it splits L1 and shared memory.
  attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  attributes[2].id = cudaLaunchAttributeClusterDimension;
  attributes[2].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim.x = static_cast<unsigned>(blocks(shape.blocks));
  config.gridDim.y = config.gridDim.z = 1;
  config.blockDim.x = static_cast<unsigned>(shape.threads);
  config.blockDim.y = config.blockDim.z = 1;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream_;
  config.attrs = attributes.data();
  if (pdl && gpu_.arch == Arch::sm90) config.numAttrs = shape.cluster_blocks > 1 ? 3 : 2;
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

}  // namespace octomoe::cuda
