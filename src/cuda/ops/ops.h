// The small kernels that stand outside the expert pipelines.
#pragma once

#include <cstddef>

#include "core/batch.h"
#include "core/block.h"
#include "core/copies.h"
#include "core/grouping.h"
#include "core/handover.h"
#include "core/layer.h"
#include "core/quantization.h"
#include "core/routing.h"
#include "core/sorting.h"
#include "cuda/ops/tile_list.h"
#include "cuda/runtime.h"

namespace octomoe::cuda {

/// Rewrites rows of activations as a GEMM reads them.
struct Conversion {
  core::Rows source;
  core::Array target;  ///< Its rows are filled up with zeros. It may be the source.
  int rows;
  int cols;
  bool rounds = false;  ///< For precision a8: to the grid of `format`.
  Format format = Format::fp8;
  int lead = 0;              ///< The columns that the first rounded block lacks; a multiple of 8.
  bool interleaves = false;  ///< Each eight columns as four-bit codes pair them: 0, 4, 1, 5...
};

void convert(const Queue& queue, const Conversion& job);
/// Whether the operands have types and rows that the next two take. Their queue has no `max_sms`.
bool projects(const core::Projection& job);
bool try_project(const Queue& queue, const core::Projection& job);
/// The router's product, with the shared expert's h and the logit of its weight.
void project_block(const Queue& queue, const core::Block& block);
void route(const Queue& queue, const core::Routing& routing);
void sort(const Queue& queue, const core::Sorting& sorting, TileList list = {});
void assign(const Queue& queue, const core::Grouping& grouping);
void quantize(const Queue& queue, const core::Quantization& job);
void dequantize(const Queue& queue, const core::Matrix& matrix, int experts, float* out);
void send(const Queue& queue, const core::Copies& copies);
void post(const Queue& queue, const core::Post& job);
void collect(const Queue& queue, const core::Collect& job);
void read_probe(const Queue& queue, const std::byte* data, std::size_t bytes);

}  // namespace octomoe::cuda
