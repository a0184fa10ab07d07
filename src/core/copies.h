// The checked description of copies to the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "octomoe/send.h"

namespace octomoe::core {

struct Copies {
  struct Run {
    const std::byte* source;
    std::byte* target;
    std::int64_t bytes;
  };

  Run runs[kMaxTransfers] = {};
  int count = 0;
};

}  // namespace octomoe::core
