// Views of Python tensors, through DLPack's C exchange API (version 1).
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "octomoe/error.h"
#include "octomoe/tensor.h"

namespace octomoe::python {

namespace nb = nanobind;

/// The start of DLPackExchangeAPI.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* previous_version;
  const void* unused[3];
  int (*view)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

class Torch {
 public:
  Torch() {
    const nb::module_ torch = nb::module_::import_("torch");
    tensor_type_ = nb::object(torch.attr("Tensor")).release();
    get_num_threads_ = nb::object(torch.attr("get_num_threads")).release();
    const auto capsule = nb::cast<nb::capsule>(tensor_type_.attr("__dlpack_c_exchange_api__"));
    api_ = static_cast<const ExchangeApi*>(capsule.data());
    if (api_->major != 1) throw nb::import_error("octomoe needs a PyTorch with DLPack version 1.");
  }

  [[nodiscard]] bool is_tensor(nb::handle object) const {
    return nb::isinstance(object, tensor_type_);
  }

  /// Errors name the argument as "call: owner name".
  Tensor view(nb::handle object, const char* call, const char* name, const char* owner = "") const {
    const auto message = [&](const std::string& problem) {
      return std::string(call) + ": " + owner + name + " " + problem;
    };
    const auto attribute = [&](const char* which) -> std::string {
      const nb::object value = object.attr(which);
      return nb::str(nb::handle(value)).c_str();
    };
    if (!is_tensor(object)) {
      throw TypeError(message("is a " + std::string(nb::inst_name(object).c_str()) +
                              ", but must be a torch.Tensor."));
    }
    nb::dlpack::dltensor source;
    if (api_->view(object.ptr(), &source) != 0) {
      PyErr_Clear();
      throw TypeError(message("has layout " + attribute("layout") + " and dtype " +
                              attribute("dtype") + " on " + attribute("device") +
                              ", but must be a plain strided tensor with data."));
    }
    const std::optional<DType> dtype = dtype_of(source.dtype);
    if (!dtype) {
      throw TypeError(
          message("has dtype " + attribute("dtype") + ", which octomoe does not take; " +
                  "expected a float type (FP8 as float8_e4m3fn), or int32 or int64 for ids."));
    }
    const std::int32_t kind = source.device.device_type;
    if (kind != kCpu && kind != kCuda && kind != kPinned) {
      throw ValueError(
          message("is on " + attribute("device") + ", but must be on the CPU or a CUDA device."));
    }
    if (source.ndim > kMaxRank) {
      throw ValueError(
          message("has shape " + attribute("shape") + ", but may have at most 8 axes."));
    }
    Tensor tensor{.data = static_cast<char*>(source.data) + source.byte_offset,
                  .dtype = *dtype,
                  .rank = source.ndim};
    if (kind == kCuda) tensor.device = {DeviceKind::cuda, source.device.device_id};
    std::copy_n(source.shape, source.ndim, tensor.shape.begin());
    std::copy_n(source.strides, source.ndim, tensor.stride.begin());
    return tensor;
  }

  std::optional<Tensor> optional_view(nb::handle object, const char* call, const char* name,
                                      const char* owner = "") const {
    if (object.is_none()) return std::nullopt;
    return view(object, call, name, owner);
  }

  /// PyTorch's current stream, or its number of threads.
  [[nodiscard]] Context context(Device device) const {
    Context context;
    if (device.kind == DeviceKind::cpu) {
      context.threads = nb::cast<int>(get_num_threads_());
    } else if (api_->current_stream(kCuda, device.index, &context.stream) != 0) {
      throw nb::python_error();
    }
    return context;
  }

 private:
  static constexpr std::int32_t kCpu = 1;
  static constexpr std::int32_t kCuda = 2;
  static constexpr std::int32_t kPinned = 3;

  static std::optional<DType> dtype_of(nb::dlpack::dtype type) {
    struct Row {
      std::uint8_t code;
      std::uint8_t bits;
      DType dtype;
    };
    static constexpr Row kRows[] = {
        {4, 16, DType::bf16},  {2, 32, DType::fp32}, {10, 8, DType::fp8},  {0, 32, DType::int32},
        {0, 64, DType::int64}, {1, 8, DType::uint8}, {2, 16, DType::fp16}, {2, 64, DType::fp64},
        {14, 8, DType::e8m0},  {0, 8, DType::int8}};
    for (const Row& row : kRows) {
      if (type.code == row.code && type.bits == row.bits && type.lanes == 1) return row.dtype;
    }
    return std::nullopt;
  }

  // Never released: they must outlive the interpreter's own teardown.
  nb::handle tensor_type_;
  nb::handle get_num_threads_;
  const ExchangeApi* api_;
};

}  // namespace octomoe::python
