// The host's part of an eager call, on the caller's own OpenMP team.
#pragma once

#include <functional>

#include "api/hybrid/job.h"

namespace octomoe::api {

/// The steps of a call that follow its post.
struct EagerSteps {
  std::function<void()> run_gpu;
  std::function<void()> collect;
  std::function<void()> check;  ///< Throws if the inputs will never arrive.
};

/// Runs `job`, and has the calling thread take the steps meanwhile.
void run_eagerly(const HostJob& job, const EagerSteps& steps, const Scratch& scratch,
                 void (*between_chunks)());

}  // namespace octomoe::api
