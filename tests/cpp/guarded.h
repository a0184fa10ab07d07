// A tensor that ends at an inaccessible page, so that reading or writing past it faults.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <new>
#include <span>

#include "octomoe/tensor.h"

namespace octomoe::testing {

template <class T>
class Guarded {
 public:
  Guarded(DType dtype, std::initializer_list<std::int64_t> shape) {
    std::size_t count = 1;
    for (const std::int64_t size : shape) count *= size;
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t usable = (count * sizeof(T) + page - 1) / page * page;
    mapped_bytes_ = usable + page;
    mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED || mprotect(mapping_, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    values_ = std::span(static_cast<T*>(mapping_), usable / sizeof(T)).last(count);
    tensor_ = Tensor::contiguous(values_.data(), dtype, shape);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, mapped_bytes_); }

  [[nodiscard]] std::span<T> values() const { return values_; }
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

 private:
  void* mapping_;
  std::size_t mapped_bytes_;
  std::span<T> values_;
  Tensor tensor_;
};

}  // namespace octomoe::testing
