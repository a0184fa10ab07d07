// What a back end provides. Everything it receives has been checked, and has at least one token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/batch.h"
#include "core/block.h"
#include "core/copies.h"
#include "core/grouping.h"
#include "core/layer.h"
#include "core/quantization.h"
#include "core/routing.h"
#include "core/sorting.h"
#include "octomoe/experts.h"
#include "octomoe/tensor.h"

namespace octomoe::core {

/// A back end's plan for a whole call: a pure function of shapes and hardware.
struct Choice {
  const char* kernel;
  const char* reason;
  Precision precision;
  int chunk_tokens;  ///< The most tokens that one `run` takes.
  int variant;       ///< The back end's own name for the kernel.
  Tuning tuning{};   ///< The choices made.
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual Choice plan(const Layer& layer, int tokens, int top_k,
                                    const Tuning& tuning) const = 0;

  /// Enough for every chunk of any call of up to `tokens` tokens, with any thread count or tuning.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Layer& layer, int tokens,
                                                    int top_k) const = 0;

  /// Computes one chunk. `workspace` holds garbage, and is aligned to Arena::kAlignment.
  virtual void run(const Layer& layer, const Batch& batch, const Choice& choice,
                   std::byte* workspace, const Context& context) const = 0;

  virtual void route(const Routing& routing, Device device, const Context& context) const = 0;

  /// The two in turn. `routing` writes the ids and weights that `batch` reads.
  virtual void run_routed(const Layer& layer, const Routing& routing, const Batch& batch,
                          const Choice& choice, std::byte* workspace,
                          const Context& context) const {
    route(routing, layer.device, context);
    run(layer, batch, choice, workspace, context);
  }

  /// The same with the router's product before it and the shared expert's result added, for a batch
  /// of one chunk. It does nothing and returns false unless it has kernels that fuse them.
  [[nodiscard]] virtual bool try_block(const Layer& /*layer*/, const Block& /*block*/,
                                       const Batch& /*batch*/, const Choice& /*choice*/,
                                       std::byte* /*workspace*/, const Context& /*context*/) const {
    return false;
  }

  /// Does nothing and returns false unless it has a kernel that beats a library's GEMM.
  [[nodiscard]] virtual bool try_project(const Projection& /*job*/, Device /*device*/,
                                         const Context& /*context*/) const {
    return false;
  }

  virtual void assign(const Grouping& grouping, Device device, const Context& context) const = 0;

  /// Unlike the rest, this may get no tokens.
  virtual void sort(const Sorting& job, Device device, const Context& context) const = 0;

  virtual void quantize(const Quantization& job, Device device, const Context& context) const = 0;

  /// Writes [experts, rows, cols] values to `out`.
  virtual void dequantize(const Matrix& matrix, int experts, float* out, Device device,
                          const Context& context) const = 0;

  virtual void send(const Copies& copies, Device device, const Context& context) const = 0;

  virtual void read_probe(const std::byte* data, std::size_t bytes, Device device,
                          const Context& context) const = 0;
};

/// No chunk has more slots than this, which bounds the scratch that `moe` needs for its routing.
inline constexpr int kMaxChunkSlots = 1 << 18;

/// On a GPU, a chunk's activations and partial results take at most this much of the workspace.
inline constexpr std::int64_t kMaxChunkBytes = std::int64_t{11} << 28U;

}  // namespace octomoe::core
