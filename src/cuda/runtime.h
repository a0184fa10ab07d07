// The CUDA runtime, as the rest of the back end uses it.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "octomoe/tensor.h"

namespace octomoe::cuda {

/// Throws DeviceError unless `status` is success. `action` completes "CUDA failed while ...".
void check(cudaError_t status, const char* action);

/// Whether the device has Hopper's own instructions, and OCTOMOE_GPU_ISA allows them.
/// Throws unless it is a GPU that we have kernels for.
bool is_hopper(Device device);

/// Where kernels go. It makes its device current for as long as it lives.
class Queue {
 public:
  /// `max_sms` of 0 is no limit.
  Queue(Device device, const Context& context, int max_sms = 0);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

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

  /// Launches `kernel`, which may start while its predecessor in the stream still runs: see
  /// ptx/pdl.cuh. It may get fewer blocks than asked for, so it loops over its work.
  template <class Params>
  void launch(void (*kernel)(Params), Shape shape, const Params& params) const {
    launch(reinterpret_cast<const void*>(kernel), shape, &params, true);
  }

  /// The same, for a kernel that starts only when its predecessor has finished.
  template <class Params>
  void launch_in_order(void (*kernel)(Params), Shape shape, const Params& params) const {
    launch(reinterpret_cast<const void*>(kernel), shape, &params, false);
  }

 private:
  void launch(const void* kernel, Shape shape, const void* params, bool early) const;

  cudaStream_t stream_;
  int sms_;
  std::int64_t max_blocks_;
  int device_;
  bool overlaps_;  ///< Whether a kernel may start before its predecessor ends.
  int previous_device_ = 0;
};

}  // namespace octomoe::cuda
