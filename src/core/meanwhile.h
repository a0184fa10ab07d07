// How a Hybrid runs both of its sides at once.
#pragma once

#include <cstdint>

namespace octomoe {

/// Has the calling thread do something else first, such as drive a GPU, while the other threads
/// start on a layer on the CPU. It is for calls that have tokens.
struct Meanwhile {
  /// Called once. It may wait for `finished`, so a thread that is alone calls it last.
  void (*work)(void* argument) noexcept = nullptr;
  void* argument = nullptr;
  std::uint32_t* finished = nullptr;  ///< Set to 1 as soon as the result is whole.
};

}  // namespace octomoe
