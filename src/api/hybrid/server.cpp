// A GPU cannot wake a thread, so this one polls the mailboxes: without a pause while calls are
// coming, between naps when they have stopped, and not at all when no graph is left.
//
// It calls neither CUDA nor Python, so nothing that waits for the GPU can hold it up.
#include "api/hybrid/server.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <exception>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "api/hybrid/helpers.h"

namespace octomoe::api {
namespace {

/// The first call after a rest waits for up to this long.
constexpr std::chrono::microseconds kNap{1000};

class Server {
 public:
  Server() { std::thread(&Server::work, this).detach(); }

  void add(std::shared_ptr<const HostJob> job) {
    const std::scoped_lock lock(mutex_);
    const std::uint32_t request = job->post().request;
    jobs_[request] = std::move(job);
    is_changed_ = true;
    has_jobs_.notify_one();
  }

  void remove(std::uint32_t request) {
    std::shared_ptr<const HostJob> job;  // It ends after the lock has.
    const std::scoped_lock lock(mutex_);
    job = std::move(jobs_.extract(request).mapped());
    is_changed_ = true;
  }

 private:
  [[noreturn]] void work() {
    pthread_setname_np(pthread_self(), "octomoe-server");
    // The program's own thread usually spins while it waits for the GPU.
    most_threads_ = std::max(Helpers::unbind() - 1, 1);
    while (true) {
      if (Helpers::spin_until([&] { return serve_one(); })) continue;
      while (!serve_one()) std::this_thread::sleep_for(kNap);
    }
  }

  bool serve_one() {
    if (is_changed_) list_mailboxes();
    return std::ranges::any_of(watched_, [&](core::Signals* signals) {
      const std::uint32_t request = std::atomic_ref(signals->requests[0]).load();
      const auto job = request != 0 ? find(request) : nullptr;
      if (!job || !job->has_arrived()) return false;
      job->answer(run(*job));
      return true;
    });
  }

  /// Waits until there is one. Their memory stays readable when their jobs have gone.
  void list_mailboxes() {
    std::unique_lock lock(mutex_);
    has_jobs_.wait(lock, [&] { return !jobs_.empty(); });
    is_changed_ = false;
    watched_.clear();
    for (const auto& [request, job] : jobs_) watched_.push_back(job->post().signals);
    std::ranges::sort(watched_);
    watched_.erase(std::ranges::unique(watched_).begin(), watched_.end());
  }

  std::shared_ptr<const HostJob> find(std::uint32_t request) {
    const std::scoped_lock lock(mutex_);
    const auto found = jobs_.find(request);
    return found != jobs_.end() ? found->second : nullptr;
  }

  core::Answer run(const HostJob& job) {
    const auto scratch = [&](std::size_t bytes) {
      if (scratch_.size() < bytes) scratch_ = std::vector<std::byte>(bytes);
      return Tensor::contiguous(scratch_.data(), DType::uint8, {std::ssize(scratch_)});
    };
    try {
      return job.run(scratch, {.threads = std::min(job.threads(), most_threads_), .crew = &crew_});
    } catch (const std::exception& error) {
      // A replay has no caller to throw to, and CUDA's error will not say why.
      std::fputs("octomoe: a Hybrid's host experts failed in a CUDA graph: ", stderr);
      std::fputs(error.what(), stderr);
      std::fputc('\n', stderr);
      return core::Answer::failed;
    }
  }

  // Only the thread itself uses these.
  Helpers crew_;
  std::vector<core::Signals*> watched_;
  std::vector<std::byte> scratch_;
  int most_threads_ = 1;

  std::atomic<bool> is_changed_ = true;
  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::map<std::uint32_t, std::shared_ptr<const HostJob>> jobs_;  ///< By their requests.
};

}  // namespace

std::shared_ptr<void> serve(std::shared_ptr<const HostJob> job) {
  static Server& server = *new Server;  // Its thread runs until the process ends.
  const std::uint32_t request = job->post().request;
  server.add(std::move(job));
  return {&server, [request](Server* own) { own->remove(request); }};
}

}  // namespace octomoe::api
