// The hand-over of a Hybrid whose two sides are both on the CPU, as before it moves to a GPU.
#include <atomic>
#include <chrono>
#include <cstring>
#include <new>
#include <stdexcept>
#include <thread>

#include "cpu/backend.h"

namespace octomoe::cpu {
namespace {

core::Answer await_answer(const core::Collect& job) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point end = Clock::now() + std::chrono::nanoseconds(job.patience_ns);
  while (true) {
    const bool is_late = Clock::now() > end;
    const core::Answer answer = std::atomic_ref(job.signals->answer).load();
    if (answer == core::Answer::failed) throw std::runtime_error("Hybrid: the host has failed.");
    if (answer != core::Answer::none) return answer;
    if (is_late) throw std::runtime_error("Hybrid: the host has not answered in time.");
    std::this_thread::yield();
  }
}

class CpuLink final : public core::Link {
 public:
  [[nodiscard]] std::byte* allocate(std::size_t bytes, Device /*device*/) const override {
    return static_cast<std::byte*>(operator new(bytes, std::align_val_t{alignof(core::Signals)}));
  }

  void post(const core::Post& job, Device /*device*/, const Context& /*context*/,
            int /*max_sms*/) const override {
    std::atomic_ref(job.signals->answer).store(core::Answer::none);
    for (int slot = 0; slot < job.batch.slots(); ++slot) job.copy_slot(slot);
    for (int token = 0; token < job.batch.tokens; ++token) {
      std::memcpy(job.x + std::int64_t{token} * job.row_bytes(), job.batch.x.values.address(token),
                  job.row_bytes());
      for (int block = 0; block < job.scale_blocks(); ++block) job.copy_scale(token, block);
    }
    for (int part = 0; part < job.parts; ++part) {
      std::atomic_ref(job.signals->requests[part]).store(job.request);
    }
  }

  void collect(const core::Collect& job, Device /*device*/, const Context& /*context*/,
               int /*max_sms*/) const override {
    const bool has_sums = await_answer(job) == core::Answer::sums;
    for (int row = 0; row < job.batch.out_rows(); ++row) {
      const float* sums = job.sums + std::int64_t{row} * job.row_runs() * core::Collect::kRun;
      for (int col = 0; col < job.hidden; ++col) {
        job.write(row, col, job.base_at(row, col) + (has_sums ? sums[col] : 0.0F));
      }
    }
  }

  void check(Device /*device*/, const Context& /*context*/) const override {}

  /// Each call is as a graph that is captured, runs once and ends.
  [[nodiscard]] std::uint64_t capture_id(Device /*device*/,
                                         const Context& /*context*/) const override {
    static std::atomic<std::uint64_t> captures = 0;
    return ++captures;
  }

  void give_to_graph(const std::shared_ptr<void>& /*object*/, Device /*device*/,
                     const Context& /*context*/) const override {}
};

}  // namespace

const core::Link& link() {
  static const CpuLink instance;
  return instance;
}

}  // namespace octomoe::cpu
