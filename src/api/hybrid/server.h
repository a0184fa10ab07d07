// The thread that runs the host's part of captured calls, whenever a graph posts one.
#pragma once

#include <memory>

#include "api/hybrid/job.h"

namespace octomoe::api {

/// Serves `job` until the last pointer to the result has gone, which may be on any thread.
[[nodiscard]] std::shared_ptr<void> serve(std::shared_ptr<const HostJob> job);

}  // namespace octomoe::api
