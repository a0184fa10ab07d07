// Views of Python tensors, and PyTorch's memory and streams, through DLPack's C exchange API
// (version 1).
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "octomoe/error.h"
#include "octomoe/tensor.h"

namespace octomoe::python {

namespace nb = nanobind;

/// DLManagedTensorVersioned.
struct ManagedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* manager;
  void (*deleter)(ManagedTensor* self);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;

  struct Release {
    void operator()(ManagedTensor* managed) const { managed->deleter(managed); }
  };
};

using Allocation = std::unique_ptr<ManagedTensor, ManagedTensor::Release>;

/// The start of DLPackExchangeAPI.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* previous_version;
  int (*allocate)(nb::dlpack::dltensor* like, ManagedTensor** out, void* errors,
                  void (*set_error)(void* errors, const char* kind, const char* message));
  const void* unused[2];
  int (*view)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

class Torch {
 public:
  Torch() {
    const nb::module_ torch = nb::module_::import_("torch");
    tensor_type_ = nb::object(torch.attr("Tensor")).release();
    get_num_threads_ = nb::object(torch.attr("get_num_threads")).release();
    out_of_memory_ = nb::object(torch.attr("OutOfMemoryError")).release();
    const auto capsule = nb::cast<nb::capsule>(tensor_type_.attr("__dlpack_c_exchange_api__"));
    api_ = static_cast<const ExchangeApi*>(capsule.data());
    if (api_->major != 1) throw nb::import_error("octomoe needs a PyTorch with DLPack version 1.");
  }

  [[nodiscard]] bool is_tensor(nb::handle object) const {
    return nb::isinstance(object, tensor_type_);
  }

  /// Errors name the argument as "call: owner name".
  Tensor view(nb::handle object, const char* call, const char* name, const char* owner = "") const {
    const auto argument = [&] { return std::string(owner) + name; };
    const auto attribute = [&](const char* which) -> std::string {
      const nb::object value = object.attr(which);
      return nb::str(nb::handle(value)).c_str();
    };
    if (!is_tensor(object)) {
      throw TypeError(
          call, argument(),
          "is a " + std::string(nb::inst_name(object).c_str()) + ", but must be a torch.Tensor.");
    }
    nb::dlpack::dltensor source;
    if (api_->view(object.ptr(), &source) != 0) {
      PyErr_Clear();
      const std::string found =
          attribute("device") == "meta"
              ? "is on meta"
              : "has layout " + attribute("layout") + " and dtype " + attribute("dtype");
      throw TypeError(call, argument(), found + ", but must be a plain strided tensor with data.");
    }
    const std::optional<DType> dtype = dtype_of(source.dtype);
    if (!dtype) {
      throw TypeError(
          call, argument(),
          "has dtype " + attribute("dtype") + ", which octomoe does not take; " +
              "expected a float type (FP8 as float8_e4m3fn), or int32 or int64 for ids.");
    }
    const std::int32_t kind = source.device.device_type;
    if (kind != kCpu && kind != kCuda && kind != kPinned) {
      throw ValueError(
          call, argument(),
          "is on " + attribute("device") + ", but must be on the CPU or a CUDA device.");
    }
    if (source.ndim > kMaxRank) {
      throw ValueError(call, argument(),
                       "has shape " + attribute("shape") + ", but may have at most 8 axes.");
    }
    Tensor tensor{.data = static_cast<char*>(source.data) + source.byte_offset,
                  .dtype = *dtype,
                  .rank = source.ndim};
    if (kind == kCuda) tensor.device = {DeviceKind::cuda, source.device.device_id};
    std::copy_n(source.shape, source.ndim, tensor.shape.begin());
    std::copy_n(source.strides, source.ndim, tensor.stride.begin());
    return tensor;
  }

  /// Nothing where `view` would throw.
  [[nodiscard]] std::optional<Tensor> try_view(nb::handle object) const {
    try {
      return view(object, "", "");
    } catch (const ArgumentError&) {
      return std::nullopt;
    }
  }

  /// Bytes from PyTorch's allocator, for the current stream. It needs no interpreter lock.
  [[nodiscard]] Allocation allocate(Device device, std::int64_t bytes) const {
    nb::dlpack::dltensor like;
    like.device = {device.kind == DeviceKind::cuda ? kCuda : kCpu, device.index};
    like.ndim = 1;
    like.dtype = {.code = 1, .bits = 8, .lanes = 1};
    like.shape = &bytes;
    std::string failure;
    const auto note = [](void* text, const char* /*kind*/, const char* message) {
      *static_cast<std::string*>(text) = message;
    };
    ManagedTensor* managed = nullptr;
    if (api_->allocate(&like, &managed, &failure, note) == 0) return Allocation(managed);
    const nb::gil_scoped_acquire locked;
    PyErr_SetString(out_of_memory_.ptr(), failure.c_str());
    throw nb::python_error();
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
  nb::handle out_of_memory_;
  const ExchangeApi* api_;
};

inline const Torch& torch() {
  static const Torch instance;
  return instance;
}

}  // namespace octomoe::python
