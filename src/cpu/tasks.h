// How a region's threads share work, and wait for each other's.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "cpu/engine.h"

namespace octomoe::cpu {

/// Hands out runs of `count` units. They shrink as the units run out, so that threads start on
/// efficient tasks and finish together.
class Units {
 public:
  struct Plan {
    int count;
    int period;  ///< No run crosses a multiple of this.
    int fewest;
    int most;
    int threads;
  };

  struct Claim {
    int first;
    int count;  ///< Zero once all are claimed.
  };

  explicit Units(const Plan& plan) : plan_(plan) {}

  Claim claim() {
    int first = next_.load(std::memory_order_relaxed);
    while (first < plan_.count) {
      const int share = (plan_.count - first) / (2 * plan_.threads);
      const int count = std::min(std::clamp(share, plan_.fewest, plan_.most),
                                 plan_.period - first % plan_.period);
      if (next_.compare_exchange_weak(first, first + count, std::memory_order_relaxed)) {
        return {first, count};
      }
    }
    return {first, 0};
  }

 private:
  alignas(kLineBytes) std::atomic<int> next_ = 0;
  Plan plan_;
};

inline void add_finished(int& finished, int count) {
  std::atomic_ref(finished).fetch_add(count, std::memory_order_release);
}

/// The work has been claimed, but when threads outnumber cores its thread may need this core.
inline void await_finished(int& finished, int count) {
  constexpr int kSpins = 200;
  for (int spins = 0; std::atomic_ref(finished).load(std::memory_order_acquire) < count;) {
    if (spins == kSpins) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

}  // namespace octomoe::cpu
