// The back end for a device.
#pragma once

#include "core/backend.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "octomoe/tensor.h"

namespace octomoe::api {

inline const core::Backend& backend_for(Device device) {
  return device.kind == DeviceKind::cpu ? cpu::backend() : cuda::backend();
}

inline const core::Link& link_for(Device device) {
  return device.kind == DeviceKind::cpu ? cpu::link() : cuda::link();
}

}  // namespace octomoe::api
