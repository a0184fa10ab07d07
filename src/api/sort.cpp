#include "octomoe/sort.h"

#include <array>

#include "api/dispatch.h"
#include "core/arena.h"
#include "core/checks/batch.h"

namespace octomoe {
namespace {

constexpr const char* kCall = "sort";

/// These keep every position, with its padding, well inside an int.
constexpr std::int64_t kMaxIds = 1 << 30;
constexpr std::int64_t kMaxAlign = 1 << 16;

}  // namespace

SortSizes sort_sizes(std::int64_t ids, std::int64_t num_experts, std::int64_t align) {
  core::in_range(kCall, "the number of ids", ids, 0, kMaxIds);
  core::in_range(kCall, "num_experts", num_experts, 1, core::kMaxExperts);
  core::in_range(kCall, "align", align, 1, kMaxAlign);
  return {core::Sorting::length(ids, num_experts, align),
          core::Arena::kAlignment + core::kMaxSortSegments * num_experts * sizeof(std::int32_t)};
}

void sort(const Tensor& ids, std::int64_t num_experts, const Sorted& out, const Tensor& workspace,
          std::int64_t align, const Context& context) {
  const std::array arguments = {core::Argument(kCall, "ids", ids, core::kIndexTypes),
                                core::Argument(kCall, "out.slots", out.slots, {DType::int32}),
                                core::Argument(kCall, "out.starts", out.starts, {DType::int32}),
                                core::Argument(kCall, "out.counts", out.counts, {DType::int32}),
                                core::Argument(kCall, "workspace", workspace, {workspace.dtype})};
  const auto& [chosen, slots, starts, counts, scratch] = arguments;
  const SortSizes sizes = sort_sizes(chosen.elements(), num_experts, align);
  slots.shaped({sizes.slots}, "[sort_sizes(...).slots]");
  starts.shaped({num_experts}, "[num_experts]");
  counts.shaped({num_experts}, "[num_experts]");
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    arguments[i].on(ids.device, "ids").contiguous();
    for (std::size_t other = 0; other < i; ++other) arguments[i].apart_from(arguments[other]);
  }

  core::Sorting job;
  job.batch.ids = {ids.data, 1, 1, ids.dtype};
  job.batch.tokens = static_cast<int>(chosen.elements());
  job.subset.total = job.subset.count = static_cast<int>(num_experts);
  job.align = static_cast<int>(align);
  job.order = static_cast<std::int32_t*>(out.slots.data);
  job.starts = static_cast<std::int32_t*>(out.starts.data);
  job.counts = static_cast<std::int32_t*>(out.counts.data);
  job.segment_counts = reinterpret_cast<std::int32_t*>(
      core::aligned_scratch(scratch, sizes.workspace_bytes, "sort_sizes"));
  api::backend_for(ids.device).sort(job, ids.device, context);
}

}  // namespace octomoe
