// Carving a workspace into arrays. Carving from null only measures, so one function can both size
// a workspace and lay it out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace octomoe::core {

class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  /// `base` is aligned to kAlignment.
  explicit Arena(std::byte* base = nullptr) : base_(base) {}

  template <class T>
  T* take(std::int64_t count) {
    std::byte* start = base_ != nullptr ? base_ + used_bytes_ : nullptr;
    used_bytes_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(start);
  }

  [[nodiscard]] std::size_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* base_;
  std::size_t used_bytes_ = 0;
};

}  // namespace octomoe::core
