// The threads that help the server with a layer.
//
// OpenMP would give the server a second team beside PyTorch's. With more threads than cores, both
// teams would then sleep after every region, and take tens of microseconds to wake.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "cpu/crew.h"

namespace octomoe::api {

class Helpers final : public Crew {
 public:
  /// How long a thread spins after its last work. It outlasts the gap between a model's steps.
  static constexpr std::chrono::milliseconds kAwake{20};

  Helpers() = default;
  ~Helpers() override;

  /// A helper that comes after this thread's `work` has returned is left out, and not waited for.
  /// One thread at a time calls this.
  void run(int threads, const Work& work) override;

  /// Spins until is_done(), and gives false if `kAwake` passes first.
  template <class Test>
  static bool spin_until(Test is_done) {
    constexpr int kPolls = 256;  // Between two offers of the core to other threads.
    const auto end = std::chrono::steady_clock::now() + kAwake;
    do {
      for (int poll = 0; poll < kPolls; ++poll) {
        if (is_done()) return true;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < end);
    return false;
  }

  /// Lets this thread, and those that it starts, use all of the process's cores, even if OpenMP has
  /// bound the thread that started it to one. Returns their number.
  static int unbind();

 private:
  static constexpr int kOpen = 1 << 30;

  void rouse();
  void help(int index, std::uint32_t seen);

  alignas(64) std::atomic<std::uint32_t> round_ = 0;  ///< The helpers wait for it to change.
  std::atomic<bool> is_ending_ = false;
  std::atomic<int> wanted_ = 0;  ///< Helpers.
  const Work* work_ = nullptr;
  alignas(64) std::atomic<int> inside_ = 0;  ///< The helpers at work, and kOpen if more may join.
  std::vector<std::thread> helpers_;
};

}  // namespace octomoe::api
