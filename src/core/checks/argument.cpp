#include "core/checks/argument.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace octomoe::core {

std::string text(const std::vector<std::int64_t>& sizes) {
  std::string list;
  for (const std::int64_t size : sizes) list += (list.empty() ? "" : ", ") + std::to_string(size);
  return "[" + list + "]";
}

std::string text(DType dtype) {
  static constexpr std::array kNames = {"float8_e4m3fn", "float8_e8m0fnu", "uint8",   "int8",
                                        "bfloat16",      "float16",        "float32", "float64",
                                        "int32",         "int64"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : join("number ", index);
}

std::string text(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : join("cuda:", device.index);
}

int in_range(const char* call, const char* name, std::int64_t value, std::int64_t least,
             std::int64_t most) {
  if (value < least || value > most) {
    refuse(call, name, "is ", value, ", but must be from ", least, " to ", most, ".");
  }
  return static_cast<int>(value);
}

Argument::Argument(const char* call, const char* owner, const char* name, const Tensor& tensor,
                   DTypes dtypes)
    : call_(call), owner_(owner), name_(name), tensor_(tensor) {
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    std::string expected;
    for (const DType& dtype : dtypes) {
      if (!expected.empty()) expected += &dtype + 1 == dtypes.end() ? " or " : ", ";
      expected += text(dtype);
    }
    throw TypeError(call, join(owner, name),
                    join("has dtype ", text(tensor.dtype), ", but must be ", expected, "."));
  }
  if (tensor.rank < 0 || tensor.rank > kMaxRank) {
    fail("has ", tensor.rank, " axes, but may have at most ", kMaxRank, ".");
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0 || tensor.stride[axis] < 0) {
      fail_shape("with strides ", stride_text(), "; neither may be negative.");
    }
  }
  if (tensor.data == nullptr && elements() != 0) fail_shape("its data pointer is null.");
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_bytes(tensor.dtype) != 0) {
    fail("starts at ", tensor.data, ", but must be aligned to its ", size_bytes(tensor.dtype),
         "-byte elements.");
  }
}

const Argument& Argument::on(Device device, const char* anchor) const {
  if (tensor_.device != device) {
    fail("is on ", text(tensor_.device), ", but must be on ", text(device), " like ", anchor, ".");
  }
  return *this;
}

const Argument& Argument::shaped(Sizes sizes, const char* axes) const {
  if (!has_shape(sizes)) fail_shape("must be ", text(sizes), ", which is ", axes, ".");
  return *this;
}

const Argument& Argument::with_unit_last_stride() const {
  if (elements() != 0 && last() != 1 && tensor_.stride[tensor_.rank - 1] != 1) {
    fail("has strides ", stride_text(),
         ", but the last must be 1. Make a contiguous copy of it; for weights, once at loading.");
  }
  return *this;
}

const Argument& Argument::contiguous() const {
  if (span_bytes() != elements() * size_bytes(tensor_.dtype)) {
    fail_shape("its strides are ", stride_text(), "; it must be contiguous.");
  }
  return *this;
}

Array Argument::rows() const {
  Array array{tensor_.data, 0, tensor_.stride[tensor_.rank - 1], tensor_.dtype};
  std::int64_t inner_rows = 1;
  for (int axis = tensor_.rank - 2; axis >= 0 && elements() != 0; --axis) {
    if (tensor_.shape[axis] == 1) continue;
    if (inner_rows == 1) array.row_stride = tensor_.stride[axis];
    if (tensor_.stride[axis] != array.row_stride * inner_rows) {
      fail_shape("its strides ", stride_text(),
                 " do not space the rows evenly. Reshape it to two axes.");
    }
    inner_rows *= tensor_.shape[axis];
  }
  return array;
}

Array Argument::writable_rows() const {
  const Array array = rows();
  const bool rows_apart = row_count() == 1 || array.row_stride > (last() - 1) * array.col_stride;
  const bool cols_apart = last() == 1 || array.col_stride > 0;
  const bool transposed =
      array.row_stride > 0 && array.col_stride > (row_count() - 1) * array.row_stride;
  if (elements() != 0 && !(rows_apart && cols_apart) && !transposed) {
    fail_shape("its strides ", stride_text(), " make its elements overlap, and it is written.");
  }
  return array;
}

Array Argument::vector() const { return {tensor_.data, tensor_.stride[0], 0, tensor_.dtype}; }

bool Argument::has_shape(Sizes sizes) const {
  return std::equal(sizes.begin(), sizes.end(), tensor_.shape.begin(),
                    tensor_.shape.begin() + tensor_.rank);
}

std::string Argument::shape_text() const {
  return text({tensor_.shape.begin(), tensor_.shape.begin() + tensor_.rank});
}

std::string Argument::stride_text() const {
  return text({tensor_.stride.begin(), tensor_.stride.begin() + tensor_.rank});
}

const Argument& Argument::per_token(const Argument& tokens, Sizes trailing,
                                    const char* axes) const {
  const int leading = tensor_.rank - static_cast<int>(trailing.size());
  const int token_axes = tokens->rank - 1;
  const auto* shape = tensor_.shape.data();
  const auto* token_shape = tokens->shape.data();
  const bool fits = leading >= 0 && std::equal(trailing.begin(), trailing.end(), shape + leading) &&
                    product(leading) == tokens.row_count() &&
                    (leading <= 1 || token_axes <= 1 ||
                     std::equal(shape, shape + leading, token_shape, token_shape + token_axes));
  if (!fits) {
    std::vector<std::int64_t> expected(token_shape, token_shape + token_axes);
    for (const std::int64_t size : trailing) expected.push_back(size);
    fail_shape("must be ", text(expected), ": ", axes, " for each token of ", tokens.name(), " ",
               tokens.shape_text(), ".");
  }
  return *this;
}

void Argument::apart_from(const Argument& other, bool may_alias) const {
  const std::int64_t gap =
      reinterpret_cast<std::intptr_t>(other->data) - reinterpret_cast<std::intptr_t>(tensor_.data);
  if (elements() == 0 || other.elements() == 0) return;
  if (gap >= span_bytes() || -gap >= other.span_bytes()) return;

  if (tensor_.rank > 0 && other->rank > 0) {
    const Array mine = rows();
    const Array theirs = other.rows();
    const std::int64_t pitch = mine.row_stride * size_bytes(mine.dtype);
    if (pitch == theirs.row_stride * size_bytes(theirs.dtype)) {
      if (may_alias && gap == 0 && mine.dtype == theirs.dtype && row_count() == other.row_count()) {
        return;
      }
      // Different columns of one wider tensor.
      const std::int64_t column = pitch > 0 ? (gap % pitch + pitch) % pitch : 0;
      if (column >= mine.index(0, last()) * size_bytes(mine.dtype) &&
          column + theirs.index(0, other.last()) * size_bytes(theirs.dtype) <= pitch) {
        return;
      }
    }
  }
  fail("overlaps ", other.name(), " in memory, but must be ",
       may_alias ? "either the same tensor or separate from it." : "separate from it.");
}

std::int64_t Argument::product(int axes) const {
  std::int64_t count = 1;
  for (int axis = 0; axis < axes; ++axis) count *= tensor_.shape[axis];
  return count;
}

std::int64_t Argument::span_bytes() const {
  if (elements() == 0) return 0;
  std::int64_t span = 1;
  for (int axis = 0; axis < tensor_.rank; ++axis) {
    span += (tensor_.shape[axis] - 1) * tensor_.stride[axis];
  }
  return span * size_bytes(tensor_.dtype);
}

}  // namespace octomoe::core
