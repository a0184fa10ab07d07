// The CUDA runtime, as the rest of the back end uses it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/gpu.h"
#include "octomoe/tensor.h"

namespace octomoe::cuda {

/// Throws DeviceError unless `status` is success. `action` completes "CUDA failed while ...".
void check(cudaError_t status, const char* action);

/// A function of the driver, which is not linked, so that the library loads without one.
void* driver_function(const char* name);

/// With no more than OCTOMOE_GPU_ISA allows. Throws unless it is a GPU that we have kernels for.
Gpu describe(Device device);

/// Where kernels go. It uses the thread's current context, such as a green one, if that is on its
/// device. Otherwise it makes the device's primary context current for as long as it lives.
class Queue {
 public:
  /// `max_sms` of 0 is no limit.
  Queue(Device device, const Context& context, int max_sms = 0);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

  /// The multiprocessors that a call may use.
  [[nodiscard]] int sms() const { return sms_; }

  /// How many blocks a launch gets when it asks for `wanted`.
  [[nodiscard]] int blocks(std::int64_t wanted) const {
    return static_cast<int>(std::min(wanted, max_blocks_));
  }

  struct Shape {
    std::int64_t blocks;
    int threads;
    std::size_t shared_bytes = 0;
    int cluster_blocks = 1;
  };

  /// Launches `kernel` after its predecessor in the stream has finished. It may get fewer blocks
  /// than asked for, so it loops over its work.
  template <class Params>
  void launch(void (*kernel)(Params), Shape shape, const Params& params) const {
    launch(reinterpret_cast<const void*>(kernel), shape, &params, false);
  }

  /// The same for a kernel that calls pdl_wait(), and so may start sooner: see ptx/pdl.cuh.
  template <class Params>
  void launch_with_pdl(void (*kernel)(Params), Shape shape, const Params& params) const {
    launch(reinterpret_cast<const void*>(kernel), shape, &params, true);
  }

 private:
  void launch(const void* kernel, Shape shape, const void* params, bool pdl) const;

  Gpu gpu_;
  cudaStream_t stream_;
  int sms_;
  std::int64_t max_blocks_;
  int device_;
  CUcontext replaced_ = nullptr;  ///< The caller's, if it is on another device.
};

}  // namespace octomoe::cuda
