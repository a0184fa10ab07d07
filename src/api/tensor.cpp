#include "octomoe/tensor.h"

#include <algorithm>

#include "core/checks/argument.h"

namespace octomoe {

Tensor Tensor::contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                          Device device) {
  Tensor tensor{.data = const_cast<void*>(data), .dtype = dtype, .device = device};
  tensor.rank = core::in_range("Tensor::contiguous", "the number of axes",
                               static_cast<std::int64_t>(shape.size()), 0, kMaxRank);
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.stride[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

}  // namespace octomoe
