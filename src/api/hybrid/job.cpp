#include "api/hybrid/job.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "cpu/backend.h"

namespace octomoe::api {
namespace {

/// A part of a post has about this much of x: what a block copies in one round.
constexpr std::int64_t kPartBytes = 16 << 10;

constexpr int kShortSlots = 256;

/// The patience is for this many products of a weight and an input, and grows with more.
constexpr double kPatientProducts = 3e10;
constexpr double kMostPatienceNs = 1e18;

std::uint32_t next_request() {
  static std::atomic<std::uint32_t> last = 0;
  const std::uint32_t request = ++last;
  return request != 0 ? request : ++last;
}

}  // namespace

HostJob::HostJob(HostSide side, const core::Batch& batch, const Mailbox::Lane& lane,
                 const core::Link& link)
    : side_(std::move(side)) {
  post_.batch = batch;
  post_.hidden = side_.experts->hidden();
  core::Arena measured;
  lay_out(measured);
  mailbox_ = mailbox_for(lane, measured.used_bytes(), link);
  core::Arena arena(mailbox_->data);
  lay_out(arena);
  post_.signals = mailbox_->signals;
  post_.request = next_request();
  const std::int64_t parts =
      core::ceil_div(std::int64_t{batch.tokens} * post_.row_bytes(), kPartBytes);
  post_.parts = static_cast<int>(std::min<std::int64_t>(parts, core::kMaxPostParts));
}

void HostJob::lay_out(core::Arena& arena) {
  const std::int64_t tokens = post_.batch.tokens;
  post_.x = arena.take<std::byte>(tokens * post_.row_bytes());
  post_.x_scales = arena.take<float>(tokens * post_.scale_blocks());
  post_.ids = arena.take<std::int32_t>(post_.batch.slots());
  post_.weights = arena.take<float>(post_.batch.slots());
  sums_ = arena.take<float>(std::int64_t{post_.batch.out_rows()} *
                            core::round_up(post_.hidden, core::Collect::kRun));
}

core::Collect HostJob::collect(const core::Array& base) const {
  const double products = 3.0 * post_.batch.slots() * post_.hidden * side_.experts->intermediate();
  const double patience_ns = side_.patience_s * 1e9 * (1 + products / kPatientProducts);
  return {.batch = post_.batch,
          .hidden = post_.hidden,
          .base = base,
          .sums = sums_,
          .signals = post_.signals,
          .patience_ns = static_cast<std::int64_t>(std::min(patience_ns, kMostPatienceNs))};
}

bool HostJob::is_short() const {
  const core::Batch& batch = post_.batch;
  return batch.slots() <= kShortSlots &&
         batch.tokens <= cpu::backend()
                             .plan(side_.experts->layer(), batch.tokens, batch.top_k, {})
                             .chunk_tokens;
}

bool HostJob::has_arrived() const {
  return std::ranges::all_of(
      std::span(post_.signals->requests, post_.parts), [&](std::uint32_t& request) {
        return std::atomic_ref(request).load(std::memory_order_acquire) == post_.request;
      });
}

bool HostJob::count_use() const {
  const core::Subset& subset = side_.experts->layer().subset;
  const std::span uses = side_.uses;
  const auto count = [](std::int64_t& entry) {
    std::atomic_ref(entry).fetch_add(1, std::memory_order_relaxed);
  };
  const int top_k = post_.batch.top_k;
  bool is_needed = false;
  for (int first = 0; first < post_.batch.slots(); first += top_k) {
    bool is_counted = false;
    for (const std::int32_t id : std::span(post_.ids + first, top_k)) {
      is_needed |= subset.local(id) >= 0;
      if (id < 0 || id >= std::ssize(uses) - 1) continue;
      count(uses[id]);
      is_counted = true;
    }
    if (is_counted) count(uses.back());
  }
  return is_needed;
}

core::Answer HostJob::run(const Scratch& scratch, const Context& context) const {
  if (!count_use()) return core::Answer::no_sums;
  const core::Batch& batch = post_.batch;
  const std::int64_t tokens = batch.tokens;
  const std::int64_t top_k = int{batch.top_k};
  CallOptions options{.scale = batch.scale, .weight_on = batch.weight_on, .combine = batch.combine};
  if (batch.x.scales) {
    options.x_scale =
        Tensor::contiguous(post_.x_scales, DType::fp32, {tokens, post_.scale_blocks()});
  }
  const int padded = core::round_up(post_.hidden, core::Collect::kRun);
  Tensor sums = batch.combine ? Tensor::contiguous(sums_, DType::fp32, {tokens, padded})
                              : Tensor::contiguous(sums_, DType::fp32, {tokens, top_k, padded});
  sums.shape[sums.rank - 1] = post_.hidden;
  api::run(*side_.experts,
           Tensor::contiguous(post_.x, batch.x.values.dtype, {tokens, post_.hidden}),
           Tensor::contiguous(post_.ids, DType::int32, {tokens, top_k}),
           Tensor::contiguous(post_.weights, DType::fp32, {tokens, top_k}), sums, scratch, options,
           context);
  return core::Answer::sums;
}

void HostJob::answer(core::Answer answer) const {
  for (std::uint32_t& request : std::span(post_.signals->requests, post_.parts)) {
    std::atomic_ref(request).store(0, std::memory_order_relaxed);
  }
  std::atomic_ref(post_.signals->answer).store(answer, std::memory_order_release);
}

}  // namespace octomoe::api
