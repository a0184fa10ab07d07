// A tensor argument with its name, so that a failed check can say what came and what was expected.
// Nothing here builds text until a check fails.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <sstream>
#include <string>
#include <vector>

#include "core/element.h"
#include "octomoe/error.h"
#include "octomoe/tensor.h"

namespace octomoe::core {

using DTypes = std::initializer_list<DType>;
using Sizes = std::initializer_list<std::int64_t>;

inline constexpr DTypes kValueTypes = {DType::bf16, DType::fp16, DType::fp32};
inline constexpr DTypes kFloatTypes = {DType::bf16, DType::fp16, DType::fp32, DType::fp64};
inline constexpr DTypes kScaleTypes = {DType::fp32, DType::bf16, DType::fp16, DType::e8m0,
                                       DType::uint8};
inline constexpr DTypes kIndexTypes = {DType::int32, DType::int64};

/// "[2, 3]".
std::string text(const std::vector<std::int64_t>& sizes);
std::string text(DType dtype);
std::string text(Device device);

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// Throws ValueError, as "call: name parts".
template <class... Parts>
[[noreturn]] void refuse(const char* call, const std::string& name, const Parts&... parts) {
  throw ValueError(call, name, join(parts...));
}

/// Checks that the number called `name` is in [least, most].
int in_range(const char* call, const char* name, std::int64_t value, std::int64_t least,
             std::int64_t most);

/// A uint8 scale means E8M0.
inline DType scale_type(DType dtype) { return dtype == DType::uint8 ? DType::e8m0 : dtype; }

class Argument {
 public:
  /// The argument's name is `owner` followed by `name`, as in "down." and "scale".
  /// Checks that the view is well formed and that its type is one of `dtypes`.
  Argument(const char* call, const char* owner, const char* name, const Tensor& tensor,
           DTypes dtypes);
  Argument(const char* call, const char* name, const Tensor& tensor, DTypes dtypes)
      : Argument(call, "", name, tensor, dtypes) {}

  /// Throws ValueError, as "call: name parts".
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(call_, join(owner_, name_), parts...);
  }
  /// Throws ValueError, as "call: name has shape [...], but parts".
  template <class... Parts>
  [[noreturn]] void fail_shape(const Parts&... parts) const {
    fail("has shape ", shape_text(), ", but ", parts...);
  }

  /// `anchor` names the argument that is on `device`.
  const Argument& on(Device device, const char* anchor) const;
  /// `axes` says what the sizes mean, as in "[experts, rows]".
  const Argument& shaped(Sizes sizes, const char* axes) const;
  const Argument& with_unit_last_stride() const;  // NOLINT(*-nodiscard): may end a chain.
  const Argument& contiguous() const;             // NOLINT(*-nodiscard)

  /// Views [..., cols] as [rows, cols].
  [[nodiscard]] Array rows() const;
  /// The same, for a tensor that is written: no two elements may share memory.
  [[nodiscard]] Array writable_rows() const;
  /// Views a tensor of rank 1 as [rows].
  [[nodiscard]] Array vector() const;

  [[nodiscard]] bool has_shape(Sizes sizes) const;
  [[nodiscard]] std::int64_t elements() const { return product(tensor_.rank); }
  [[nodiscard]] std::int64_t row_count() const { return product(tensor_.rank - 1); }
  [[nodiscard]] std::int64_t last() const { return tensor_.shape[tensor_.rank - 1]; }
  [[nodiscard]] std::string shape_text() const;
  [[nodiscard]] std::string stride_text() const;
  [[nodiscard]] const char* name() const { return name_; }
  const Tensor& operator*() const { return tensor_; }
  const Tensor* operator->() const { return &tensor_; }

  /// Checks that this has one entry of shape `trailing` for each row of `tokens`: either with the
  /// same leading axes, or with one of the two flattened. `axes` names the trailing sizes.
  const Argument& per_token(const Argument& tokens, Sizes trailing, const char* axes) const;

  /// Checks that this, which is written, shares no memory with `other`. With `may_alias`, the two
  /// may also be the very same rows.
  void apart_from(const Argument& other, bool may_alias = false) const;

 private:
  [[nodiscard]] std::int64_t product(int axes) const;
  [[nodiscard]] std::int64_t span_bytes() const;

  const char* call_;
  const char* owner_;
  const char* name_;
  const Tensor& tensor_;  // NOLINT(*-avoid-const-or-ref-data-members): a view for one check.
};

}  // namespace octomoe::core
