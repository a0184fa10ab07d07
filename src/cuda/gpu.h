// All that the planner knows of a GPU.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

/// The instructions that kernels may use. Every GPU but Hopper runs sm_80's.
enum class Arch : std::uint8_t { sm80, sm90 };

/// The least shared memory that a block can have on any GPU that runs sm_80's kernels.
inline constexpr int kSm80SharedBytes = 99 << 10;

struct Gpu {
  Arch arch;
  int sms;
  int shared_bytes;  ///< The most that one block can have.
  std::int64_t l2_bytes;
};

}  // namespace octomoe::cuda
