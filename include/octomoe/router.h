// Choosing each token's experts from its logits.
#pragma once

#include <cstdint>
#include <optional>

#include "octomoe/export.h"
#include "octomoe/tensor.h"

namespace octomoe {

enum class Score : std::uint8_t { softmax, sigmoid, sqrt_softplus, none };
enum class GroupScore : std::uint8_t { top2, max };

struct RouterOptions {
  Score score = Score::softmax;
  bool renormalize = true;
  std::optional<Tensor> bias{};  ///< [experts]; affects the selection only.
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
  GroupScore group_score = GroupScore::top2;
  float scale = 1.0F;
};

class OCTOMOE_API Router {
 public:
  explicit Router(std::int64_t top_k, const RouterOptions& options = {});

  /// Routes `logits` ([..., experts]) into `ids` (int32) and `weights` (FP32), both [..., top_k].
  /// The best expert comes first, and ties go to the lowest index.
  void operator()(const Tensor& logits, const Tensor& ids, const Tensor& weights,
                  const Context& context = {}) const;

  [[nodiscard]] int top_k() const { return top_k_; }
  [[nodiscard]] const RouterOptions& options() const { return options_; }

 private:
  int top_k_;
  RouterOptions options_;
};

/// A router's own product, logits = x * weight^T, for a few tokens on a GPU. It starts and ends
/// sooner than a library's GEMM. It writes nothing and returns false unless `x` ([tokens, hidden])
/// is BF16 and `weight` ([experts, hidden]) BF16 or FP32, with rows of whole, aligned 16-byte
/// words, and the product is small enough for that to matter. `logits` is [tokens, experts], BF16,
/// FP16 or FP32.
[[nodiscard]] OCTOMOE_API bool try_logits(const Tensor& x, const Tensor& weight,
                                          const Tensor& logits, const Context& context = {});

}  // namespace octomoe
