// How a stream hands a call's tokens to experts on the host, and takes their sums back.
//
//   stream:  post ----------> the GPU's own experts ----------> collect
//              | inputs, then `requests`                           ^ `answer`, then the sums
//   host:      +------------> the host's experts ------------------+
//
// All of it passes through host memory that the GPU can reach, and neither step has an argument
// that changes between replays, so a CUDA graph can hold them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/batch.h"
#include "core/portable.h"
#include "octomoe/tensor.h"

namespace octomoe::core {

/// A post is cut into parts, since blocks cannot count together in host memory.
inline constexpr int kMaxPostParts = 16;

enum class Answer : std::uint32_t {  // NOLINT(performance-enum-size): a word for the GPU to poll.
  none,
  sums,
  no_sums,  ///< No token has an expert on the host.
  failed,
};

/// Each side writes a cache line of its own, but for a post's withdrawal of the last answer.
struct Signals {
  alignas(128) std::uint32_t requests[kMaxPostParts];  ///< Each is set once its part has arrived.
  alignas(128) Answer answer;
};

/// Copies a batch's inputs to the host, without gaps and in fixed types.
struct Post {
  Batch batch;
  int hidden;
  std::byte* x;     ///< [tokens, hidden], in its own type.
  float* x_scales;  ///< [tokens, scale_blocks()].
  std::int32_t* ids;
  float* weights;
  Signals* signals;
  std::uint32_t request;  ///< Never 0.
  int parts;

  [[nodiscard]] OCTOMOE_INLINE int row_bytes() const {
    return hidden * size_bytes(batch.x.values.dtype);
  }
  [[nodiscard]] OCTOMOE_INLINE int scale_blocks() const {
    return batch.x.scales ? ceil_div(hidden, kActivationBlock) : 0;
  }
  /// A token that is not live gets ids of -1.
  OCTOMOE_INLINE void copy_slot(int slot) const {
    const int token = batch.top_k.quotient(slot);
    const int k = slot - token * batch.top_k;
    const std::int64_t id = batch.ids.int_at(token, k);
    const float weight = batch.weights.at(token, k);
    const bool counts = token < batch.live() && id == static_cast<std::int32_t>(id);
    ids[slot] = counts ? static_cast<std::int32_t>(id) : -1;
    weights[slot] = weight;
  }
  OCTOMOE_INLINE void copy_scale(int token, int block) const {
    x_scales[std::int64_t{token} * scale_blocks() + block] = batch.x.scales.at(token, block);
  }
};

/// Waits for the host's answer, and writes `base` plus its sums to the batch's `out`.
struct Collect {
  /// The host's rows of sums are padded to a multiple of this many.
  static constexpr int kRun = 4;

  Batch batch;
  int hidden;
  Array base;  ///< Like `out`, or absent. The rows of tokens that are not live count as zeros.
  const float* sums;
  Signals* signals;
  std::int64_t patience_ns;

  [[nodiscard]] OCTOMOE_INLINE int row_runs() const { return ceil_div(hidden, kRun); }

  [[nodiscard]] OCTOMOE_INLINE float base_at(int row, int col) const {
    const bool is_live = !batch.combine || row < batch.live();
    return base && col < hidden && is_live ? base.at(row, col) : 0.0F;
  }
  OCTOMOE_INLINE void write(int row, int col, float value) const {
    if (col < hidden) batch.out.set(row, col, value);
  }
};

/// A device's side of the hand-over. The CPU has no stream, so there each step runs at once.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Host memory that every such device can reach, even during a capture. It is never freed, since
  /// that would wait for the whole device.
  [[nodiscard]] virtual std::byte* allocate(std::size_t bytes, Device device) const = 0;

  virtual void post(const Post& job, Device device, const Context& context, int max_sms) const = 0;

  /// If the host fails, or outlasts the patience, so does the stream.
  virtual void collect(const Collect& job, Device device, const Context& context,
                       int max_sms) const = 0;

  /// Throws if the stream has failed, and so will post nothing more.
  virtual void check(Device device, const Context& context) const = 0;

  /// A number for the capture that the stream is in, which no other capture has.
  [[nodiscard]] virtual std::uint64_t capture_id(Device device, const Context& context) const = 0;

  /// Keeps `object` for as long as the graph that is being captured can run.
  virtual void give_to_graph(const std::shared_ptr<void>& object, Device device,
                             const Context& context) const = 0;
};

}  // namespace octomoe::core
