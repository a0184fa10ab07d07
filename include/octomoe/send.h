// Bringing a call's inputs to experts on the host.
#pragma once

#include <span>

#include "octomoe/export.h"
#include "octomoe/tensor.h"

namespace octomoe {

inline constexpr int kMaxTransfers = 8;

struct Transfer {
  Tensor source;
  Tensor target;  ///< On the CPU, and pinned if the source is on a GPU.
};

/// Starts the copies, all in one launch; they have arrived when the stream has reached them. It
/// copies nothing and returns false unless each source is on `device`, and it and its target are
/// contiguous and have one shape and dtype.
[[nodiscard]] OCTOMOE_API bool try_send(std::span<const Transfer> transfers, Device device,
                                        const Context& context = {});

}  // namespace octomoe
