// The pipeline for small batches, with 16-bit activations.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/block.h"
#include "core/layer.h"
#include "cuda/formats/scale_runs.h"
#include "cuda/runtime.h"
#include "cuda/stream/plan.h"

namespace octomoe::cuda::stream {

/// With `routing`, gate_up first makes the batch's ids and weights. With `block`, down adds the
/// shared expert's result.
void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace, const core::Routing* routing = nullptr,
         const core::Block* block = nullptr);

/// What both kernels are launched from.
struct Call {
  const Queue& queue;
  const core::Layer& layer;
  const core::Batch& batch;
  Buffers buffers;
  LayerRuns runs;
  core::Array x;  ///< In 16 bits, with aligned rows.
  const core::Routing* routing;
  const core::Block* block;
};

/// The launches for weights of format F: see launch.cuh.
template <class F, Arch kArch>
struct Kernels {
  /// Returns the shared memory that its block leaves on a multiprocessor, which is down's `room`.
  static int gate_up(const Call& call);
  static void down(const Call& call, int room);
};

}  // namespace octomoe::cuda::stream
