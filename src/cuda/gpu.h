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
  double bytes_per_s;  ///< Its memory's peak.

  /// Whether a few rows' four-bit weights come faster than they are expanded. They do on an H200,
  /// and not on an H100.
  [[nodiscard]] bool outruns_expansion() const { return bytes_per_s > 30e9 * sms; }
};

}  // namespace octomoe::cuda
