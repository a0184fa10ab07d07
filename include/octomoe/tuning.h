// Measured choices that replace the planner's own. `octomoe tune` finds them.
#pragma once

#include <cstdint>
#include <optional>

namespace octomoe {

/// The choices for one size of batch on a GPU. Those that are absent stay the planner's, and none
/// can override ExpertsOptions::precision or pick a kernel that does not take the layer.
struct Tuning {
  std::int64_t tokens = 1;  ///< A call takes the nearest entry that has its top_k.
  std::int64_t top_k = 1;
  std::optional<bool> decode{};         ///< The decode kernels, not the wgmma pipeline.
  std::optional<bool> pair_blocks{};    ///< Two blocks share each load of weights.
  std::optional<bool> sort_x{};         ///< x is copied in sorted order, not gathered.
  std::optional<bool> keep_in_l2{};     ///< L2 prefers rows and partial results to weights.
  std::optional<bool> combine_early{};  ///< Partial results are combined in bands, while in L2.

  [[nodiscard]] bool chooses() const {
    return decode || pair_blocks || sort_x || keep_in_l2 || combine_early;
  }
};

}  // namespace octomoe
