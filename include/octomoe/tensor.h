// Views of memory that the caller owns, and where a call runs.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "octomoe/export.h"

namespace octomoe {

enum class DType : std::uint8_t { fp8, e8m0, uint8, int8, bf16, fp16, fp32, fp64, int32, int64 };

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

inline constexpr int kMaxRank = 8;

/// A strided view. It owns nothing, and `data` may be null when it has no elements.
struct OCTOMOE_API Tensor {
  void* data = nullptr;
  DType dtype = DType::fp32;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> stride{};  ///< In elements, never negative.

  /// A row-major view without gaps.
  static Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = {});

  friend bool operator==(const Tensor&, const Tensor&) = default;
};

class Crew;

/// Where a call's work goes.
struct Context {
  void* stream = nullptr;  ///< A cudaStream_t, for tensors on a GPU.
  int threads = 0;         ///< For tensors on the CPU; 0 takes OpenMP's default.
  Crew* crew = nullptr;    ///< The library's own.
  /// Called on the calling thread between the chunks of a long batch. It may throw to end the call,
  /// which leaves the output partly written.
  void (*between_chunks)() = nullptr;
};

}  // namespace octomoe
