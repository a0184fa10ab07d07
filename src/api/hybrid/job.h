// The host's part of one call of a Hybrid.
#pragma once

#include <cstdint>
#include <memory>

#include "api/hybrid/mailbox.h"
#include "api/internal.h"
#include "core/arena.h"
#include "core/handover.h"

namespace octomoe::api {

class HostJob {
 public:
  /// `batch` is checked, and on the lane's device.
  HostJob(HostSide side, const core::Batch& batch, const Mailbox::Lane& lane,
          const core::Link& link);

  [[nodiscard]] const core::Post& post() const { return post_; }
  [[nodiscard]] core::Collect collect(const core::Array& base) const;
  [[nodiscard]] int threads() const { return side_.threads; }

  /// Whether it is one chunk, and so little work that launching the GPU's is a part worth hiding.
  [[nodiscard]] bool is_short() const;

  [[nodiscard]] bool has_arrived() const;

  /// Runs the host's experts on the inputs that have arrived.
  [[nodiscard]] core::Answer run(const Scratch& scratch, const Context& context) const;

  /// Lets the stream go on, after which the mailbox is no longer this job's to read.
  void answer(core::Answer answer) const;

 private:
  void lay_out(core::Arena& arena);
  /// Counts the use of every expert, and tells whether any that is used is on the host.
  [[nodiscard]] bool count_use() const;

  HostSide side_;
  std::shared_ptr<const Mailbox> mailbox_;
  core::Post post_{};
  float* sums_ = nullptr;
};

}  // namespace octomoe::api
