// Threads that run a layer in the place of a plain OpenMP region.
#pragma once

#include <functional>

namespace octomoe {

class Crew {
 public:
  /// Does tasks until none is left to claim, and never throws. It gives false if it could not
  /// start.
  using Work = std::function<bool()>;

  Crew() = default;
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  virtual ~Crew() = default;

  /// Calls `work` on this thread and on up to `threads - 1` others, and returns when they all have.
  virtual void run(int threads, const Work& work) = 0;
};

}  // namespace octomoe
