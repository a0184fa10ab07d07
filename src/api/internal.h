// What the library exports for the Python package alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "octomoe/experts.h"

namespace octomoe::api {

/// Gives a workspace of that many bytes, once the other arguments have passed their checks.
using Scratch = std::function<Tensor(std::size_t bytes)>;

/// `experts(...)`, `moe` and `grouped`, for a caller that need not ask for the size beforehand.
OCTOMOE_API void run(const Experts& experts, const Tensor& x, const Tensor& ids,
                     const Tensor& weights, const Tensor& out, const Scratch& scratch,
                     const CallOptions& options, const Context& context);
OCTOMOE_API void run_routed(const Experts& experts, const Tensor& x, const Tensor& logits,
                            const Router& router, const Tensor& out, const Scratch& scratch,
                            const CallOptions& options, const Context& context);
OCTOMOE_API void run_grouped(const Experts& experts, const Tensor& x,
                             const std::optional<Tensor>& starts, const Tensor& counts,
                             const Tensor& out, const Scratch& scratch,
                             const std::optional<Tensor>& x_scale, const Context& context);

/// try_logits with a bias, and at any size.
[[nodiscard]] OCTOMOE_API bool try_any_logits(const Tensor& x, const Tensor& weight,
                                              const std::optional<Tensor>& bias,
                                              const Tensor& logits, bool batch_invariant,
                                              const Context& context);

/// A Layer's parts beside its routed experts.
struct Block {
  Tensor router_weight;
  std::optional<Tensor> router_bias;
  DType logits_dtype;
  Router router;
  const Experts* shared;
  std::optional<Tensor> shared_gate;  ///< [1, hidden].
  float shared_scale;
  std::optional<Tensor> shared_out;  ///< Receives its result, which `out` then lacks.
  std::optional<Tensor> padding;     ///< As for `moe`.
};

/// The whole block, for `x` of [tokens, hidden]. It writes nothing and returns false unless the
/// back end can fuse it.
[[nodiscard]] OCTOMOE_API bool try_block(const Experts& experts, const Block& block,
                                         const Tensor& x, const Tensor& out, const Scratch& scratch,
                                         const Context& context);

/// Checks the arguments of `experts(...)`, as if it were called `call` and the experts were on
/// `device`, and runs nothing. Any `workspace` must have `workspace_bytes`.
OCTOMOE_API void check_call(const char* call, const Experts& experts, Device device,
                            const Tensor& x, const Tensor& ids, const Tensor& weights,
                            const Tensor& out, const CallOptions& options,
                            const std::optional<Tensor>& workspace, std::size_t workspace_bytes);

/// A Hybrid's experts on the CPU.
struct HostSide {
  std::shared_ptr<const Experts> experts;
  std::span<std::int64_t> uses{};  ///< Counts each id, and last the tokens. It may be empty.
  int threads = 1;
  double patience_s = 0;          ///< How long a stream waits for a small batch before it fails.
  std::shared_ptr<void> owner{};  ///< Of the memory above. A graph keeps it.
};

struct HybridCall {
  const Experts* gpu_experts;  ///< Or null.
  HostSide host;
  Tensor x;
  Tensor ids;
  Tensor weights;
  Tensor out;
  CallOptions options;
  Scratch workspace;
  Scratch host_workspace;
  Scratch gpu_sums;
  const void* shared_workspace;  ///< The caller's own, if any. Calls that share one never overlap.
  bool is_captured;
  void (*between_chunks)();  ///< For the host's part of an eager call.
};

/// Adds the two sides' results. An eager call returns when the host's part is done.
OCTOMOE_API void run_hybrid(const HybridCall& call, const Context& context);

}  // namespace octomoe::api
