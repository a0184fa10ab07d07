// The expert computation, and the whole layer:
//
//   g, u = x * gate[e]^T + bias,  x * up[e]^T + bias
//   y    = scale * sum over a token's experts of w * (act(g, u) * down[e]^T + bias)
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "octomoe/export.h"
#include "octomoe/router.h"
#include "octomoe/tensor.h"
#include "octomoe/tuning.h"
#include "octomoe/weight.h"

namespace octomoe {

namespace core {
struct Layer;
}

enum class Layout : std::uint8_t { gate_up, up_gate, interleaved, ungated };
/// `automatic` and `fast` pick the faster of a16 and a8, but only `fast` does for four-bit weights.
enum class Precision : std::uint8_t { automatic, a16, a8, fast };
enum class WeightOn : std::uint8_t { output, input, gate_up };
enum class ActivationKind : std::uint8_t { silu, gelu, gelu_tanh, relu2, situ };
enum class Clamp : std::uint8_t { input, output };

/// One number for all experts, or an [experts] tensor.
using PerExpert = std::variant<float, Tensor>;

/// Gated, the result is f(g) * (u + beta). With `limit`, u is clamped to +-limit, and g
/// (Clamp::input) or f(g) (Clamp::output) from above.
///
/// With cap(x, c) = c * tanh(x / c), situ is cap(g, gate_cap) * sigmoid(g).
struct Activation {
  ActivationKind kind = ActivationKind::silu;
  PerExpert alpha = 1.0F;  ///< silu is g * sigmoid(alpha * g).
  PerExpert beta = 0.0F;
  std::optional<PerExpert> limit{};
  Clamp clamp = Clamp::input;
  std::optional<float> gate_cap{};  ///< situ needs it. relu2 then squares cap(g, gate_cap).
  std::optional<float> up_cap{};    ///< For situ: u becomes cap(u, up_cap), after any clamp.
};

struct ExpertsOptions {
  Layout layout = Layout::gate_up;
  Activation activation{};
  Precision precision = Precision::automatic;
  std::int64_t first_expert = 0;              ///< The global id of local expert 0.
  std::optional<std::int64_t> num_experts{};  ///< Over all ranks; a planning hint.
  std::optional<Tensor> expert_map{};         ///< Global id to local, -1 if absent.
  bool batch_invariant = false;               ///< A token's bits then do not depend on its batch.
  std::optional<std::int64_t> max_sms{};
  std::vector<Tuning> tuning{};
};

struct CallOptions {
  std::optional<Tensor> x_scale{};  ///< For FP8 x: a scalar, [tokens] or [tokens, hidden / 128].
  float scale = 1.0F;
  WeightOn weight_on = WeightOn::output;
  bool combine = true;                  ///< When false, `out` is [..., top_k, hidden].
  std::optional<Tensor> add{};          ///< [..., hidden], added before the final rounding.
  std::optional<Tensor> live_tokens{};  ///< An int32 scalar; later rows come out zero.
  std::optional<Tensor> ids_out{};      ///< For `moe`: receives the chosen ids.
  std::optional<Tensor> padding{};      ///< For `moe`: [tokens] uint8; where set, ids are -1.
};

/// What a call will run.
struct Plan {
  std::string kernel;
  Precision precision = Precision::a16;  ///< a16 or a8.
  std::size_t workspace_bytes = 0;
  std::int64_t chunk_tokens = 0;  ///< Longer batches run in chunks of this many tokens.
  std::string reason;             ///< Why the planner chose this kernel.
  Tuning choices{};               ///< Those that apply to it, whether tuned or not.
};

class OCTOMOE_API Experts {
 public:
  /// `gate_up` is [experts, 2 * intermediate, hidden] and `down` [experts, hidden, intermediate].
  Experts(const Weight& gate_up, const Weight& down, const ExpertsOptions& options = {});
  Experts(const Weight& gate, const Weight& up, const Weight& down,
          const ExpertsOptions& options = {});

  /// `x` and `out` are [..., hidden]; `ids` and `weights` are [..., top_k]. `workspace` is a
  /// contiguous tensor of at least workspace_bytes() bytes, of any content.
  void operator()(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& out,
                  const Tensor& workspace, const CallOptions& options = {},
                  const Context& context = {}) const;

  /// For expert-parallel engines: rows starts[e] to starts[e] + counts[e] - 1 of `x` belong to
  /// local expert e. Each gets its unweighted result in `out`, and other rows stay unwritten.
  /// Without `starts`, `x` and `x_scale` are [experts, capacity, ...], with any strides between
  /// experts. The workspace is that of all the rows, with top_k 1.
  void grouped(const Tensor& x, const std::optional<Tensor>& starts, const Tensor& counts,
               const Tensor& out, const Tensor& workspace,
               const std::optional<Tensor>& x_scale = {}, const Context& context = {}) const;

  /// Enough for any call of up to `tokens` tokens, whatever its types and options.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens, std::int64_t top_k) const;
  [[nodiscard]] Plan explain(std::int64_t tokens, std::int64_t top_k) const;

  [[nodiscard]] int experts() const;
  [[nodiscard]] int hidden() const;
  [[nodiscard]] int intermediate() const;
  [[nodiscard]] Device device() const;

  /// The checked description that the back ends read. Not part of the stable interface.
  [[nodiscard]] const core::Layer& layer() const { return *layer_; }
  /// The entry that applies to such a batch, or an empty one. Not part of the stable interface.
  [[nodiscard]] Tuning tuning_for(int tokens, int top_k) const;

 private:
  std::shared_ptr<const core::Layer> layer_;
  std::vector<Tuning> tuning_;
};

/// Routing and the experts in one call, with the same bits as the two steps give.
OCTOMOE_API void moe(const Tensor& x, const Tensor& logits, const Router& router,
                     const Experts& experts, const Tensor& out, const Tensor& workspace,
                     const CallOptions& options = {}, const Context& context = {});

/// The function that `experts` computes, slowly, in FP64 and with no activation quantised.
/// Every tensor is on the CPU, and `out` is FP64.
OCTOMOE_API void reference(const Experts& experts, const Tensor& x, const Tensor& ids,
                           const Tensor& weights, const Tensor& out,
                           const CallOptions& options = {}, const Context& context = {});

}  // namespace octomoe
