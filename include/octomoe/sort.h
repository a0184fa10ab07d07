// Putting slots in expert order, for callers that bring their own grouped GEMM.
#pragma once

#include <cstddef>
#include <cstdint>

#include "octomoe/export.h"
#include "octomoe/tensor.h"

namespace octomoe {

/// Contiguous int32 tensors.
struct Sorted {
  /// [SortSizes::slots]: each expert's slots (token * top_k + k) in rising order, and -1 elsewhere.
  Tensor slots;
  Tensor starts;  ///< [num_experts]: where each expert's slots start, a multiple of `align`.
  Tensor counts;  ///< [num_experts].
};

struct SortSizes {
  std::int64_t slots;  ///< The most that any ids can need.
  std::size_t workspace_bytes;
};

OCTOMOE_API SortSizes sort_sizes(std::int64_t ids, std::int64_t num_experts,
                                 std::int64_t align = 1);

/// `ids` is contiguous, of any shape. An id outside [0, num_experts) is left out.
OCTOMOE_API void sort(const Tensor& ids, std::int64_t num_experts, const Sorted& out,
                      const Tensor& workspace, std::int64_t align = 1, const Context& context = {});

}  // namespace octomoe
