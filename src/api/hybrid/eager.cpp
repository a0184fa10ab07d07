#include "api/hybrid/eager.h"

#include <omp.h>

#include <atomic>
#include <exception>

#include "api/hybrid/helpers.h"
#include "cpu/crew.h"

namespace octomoe::api {
namespace {

/// Launching takes tens of microseconds, so the calling thread does it while the others start on
/// the layer, which must be one chunk. They answer without it, so a launch that blocks is harmless.
class LaunchingCrew final : public Crew {
 public:
  LaunchingCrew(const HostJob& job, const EagerSteps& steps) : job_(job), steps_(steps) {}

  void run(int threads, const Work& work) override {
    std::atomic<int> working = 0;
    std::atomic<int> able = 0;
#pragma omp parallel num_threads(threads)
    {
      if (omp_get_thread_num() == 0 && omp_get_num_threads() > 1) launch();
      ++working;
      if (work()) ++able;
      // No task is left to claim, so once no thread is working they are all done.
      if (--working == 0 && able > 0 && !is_answered_.exchange(true)) {
        job_.answer(core::Answer::sums);
      }
    }
  }

  /// Does whatever `run` has left undone, or all of it if no expert was needed.
  void finish(core::Answer answer) {
    if (!is_answered_) job_.answer(answer);
    if (!has_launched_) launch();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void launch() noexcept {
    has_launched_ = true;
    try {
      steps_.run_gpu();
      steps_.collect();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  const HostJob& job_;
  const EagerSteps& steps_;
  std::atomic<bool> is_answered_ = false;
  bool has_launched_ = false;
  std::exception_ptr error_;
};

}  // namespace

void run_eagerly(const HostJob& job, const EagerSteps& steps, const Scratch& scratch,
                 void (*between_chunks)()) {
  const auto await_inputs = [&] {
    while (!Helpers::spin_until([&] { return job.has_arrived(); })) steps.check();
  };
  if (job.is_short()) {
    await_inputs();
    LaunchingCrew crew(job, steps);
    return crew.finish(job.run(scratch, {.threads = job.threads(), .crew = &crew}));
  }
  // The stream gets its collect only afterwards, since Ctrl-C may end the call between chunks.
  steps.run_gpu();
  await_inputs();
  job.answer(job.run(scratch, {.threads = job.threads(), .between_chunks = between_chunks}));
  steps.collect();
}

}  // namespace octomoe::api
