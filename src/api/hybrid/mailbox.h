// The host memory through which a Hybrid's calls pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/handover.h"

namespace octomoe::api {

struct Mailbox {
  /// Calls of one lane follow each other on the device, and so may share a mailbox.
  struct Lane {
    Device device{};
    bool is_captured = false;
    const void* stream = nullptr;
    std::uint64_t capture = 0;
    const void* workspace = nullptr;

    friend bool operator==(const Lane&, const Lane&) = default;
  };

  core::Signals* signals;
  std::byte* data;
  std::size_t bytes;
};

/// One with room for `bytes`, which returns to the pool with the last pointer to it. An eager call
/// has it to itself until then, and captured calls share it with the others of their lane.
std::shared_ptr<const Mailbox> mailbox_for(const Mailbox::Lane& lane, std::size_t bytes,
                                           const core::Link& link);

}  // namespace octomoe::api
