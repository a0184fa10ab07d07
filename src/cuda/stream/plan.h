// The stream pipeline's sizes, the layers that it takes, and its workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.h"
#include "core/block.h"
#include "core/layer.h"

namespace octomoe::cuda::stream {

/// More than any GPU has multiprocessors.
inline constexpr int kMaxBlocks = 256;

inline constexpr int kStepCols = 128;
inline constexpr int kStageSteps = 2;
inline constexpr int kStageCols = kStageSteps * kStepCols;
inline constexpr int kSetOutputs = 8;

/// Activations are BF16, unless the weights are FP16.
enum class RowType : std::uint8_t { bf16, fp16, quartets };

/// Tells a down block that the gate_up block of the same index has asked for its last weights.
/// Down's first then keep the memory busy while h changes hands; any sooner, they would delay
/// gate_up's. It orders no data, so a stale value costs only time.
enum class Cue : int { wait, go };  // NOLINT(*-enum-size): blocks write neighbouring ones.

struct Buffers {
  int x_stride;
  int h_stride;
  std::uint16_t* x;
  std::uint16_t* h;
  RowType h_type;
  Cue* cues;

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k);
};

/// Each block groups a chunk's slots by itself, in shared memory.
inline constexpr int kMaxSlots = 512;

/// Whether the weights are aligned 16-byte words in whole sets of rows, with scales that a stage
/// has room for.
bool takes(const core::Layer& layer);

/// Whether gate_up can route by this rule: see routing.cuh.
bool takes_routing(const core::Layer& layer, const core::Routing& routing);
inline constexpr int kMaxRoutedExperts = 1024;

/// Whether they can add its terms as the wgmma pipeline does: see Stream::ordered.
bool matches_wgmma(const core::Layer& layer);

/// Whether ops/logits.cu and the down kernel of `layer` can run that shared expert between them.
bool takes_shared(const core::Layer& layer, const core::Layer& shared);

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k);

}  // namespace octomoe::cuda::stream
