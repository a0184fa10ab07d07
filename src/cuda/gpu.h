// All that the planner knows of a GPU.
#pragma once

#include <cstdint>

namespace octomoe::cuda {

/// The instructions that kernels may use. Every GPU but Hopper runs sm_80's.
enum class Arch : std::uint8_t { sm80, sm90 };

struct Gpu {
  Arch arch;
  int sms;
  int shared_bytes;  ///< The most that one block can have.
  std::int64_t l2_bytes;
};

}  // namespace octomoe::cuda
