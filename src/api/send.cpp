#include "octomoe/send.h"

#include <iterator>

#include "api/dispatch.h"
#include "core/checks/argument.h"

namespace octomoe {

bool try_send(std::span<const Transfer> transfers, Device device, const Context& context) {
  constexpr const char* kCall = "try_send";
  core::in_range(kCall, "the number of transfers", std::ssize(transfers), 0, kMaxTransfers);
  core::Copies copies;
  for (const auto& [source, target] : transfers) {
    const int rank = core::in_range(kCall, "a source's number of axes", source.rank, 0, kMaxRank);
    if (source.device != device || target.device.kind != DeviceKind::cpu ||
        source.dtype != target.dtype || rank != target.rank) {
      return false;
    }
    std::int64_t elements = 1;
    bool contiguous = true;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const std::int64_t size = source.shape[axis];
      if (size != target.shape[axis] || size < 0) return false;
      contiguous &=
          size == 1 || (source.stride[axis] == elements && target.stride[axis] == elements);
      elements *= size;
    }
    if (elements == 0) continue;
    if (!contiguous) return false;
    if (source.data == nullptr || target.data == nullptr) {
      core::refuse(kCall, source.data == nullptr ? "a source's data" : "a target's data",
                   "is null, but must point to its ", elements, " elements.");
    }
    copies.runs[copies.count++] = {static_cast<const std::byte*>(source.data),
                                   static_cast<std::byte*>(target.data),
                                   elements * core::size_bytes(source.dtype)};
  }
  if (copies.count > 0) api::backend_for(device).send(copies, device, context);
  return true;
}

}  // namespace octomoe
