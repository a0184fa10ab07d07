// Planning and launching the decode kernels.
#include "cuda/decode/decode.h"

#include <bit>
#include <utility>

#include "core/arena.h"
#include "cuda/decode/down.cuh"
#include "cuda/decode/gate_up.cuh"
#include "cuda/decode/stage.cuh"

namespace octomoe::cuda::decode {
namespace {

static_assert(kMaxSlots / kMaxInvariantSlots >= kMaxTeamWarps);

/// More than any GPU has multiprocessors.
constexpr int kMaxBlocks = 256;

struct Buffers {
  int x_stride;
  int h_stride;
  std::uint16_t* x;
  std::uint16_t* h;
  Cue* cues;

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k)
      : x_stride(core::round_up(layer.hidden(), kStepCols)),
        h_stride(core::round_up(layer.intermediate(), kStepCols)),
        x(arena.take<std::uint16_t>(tokens * x_stride)),
        h(arena.take<std::uint16_t>(tokens * top_k * h_stride)),
        cues(arena.take<Cue>(kMaxBlocks)) {}
};

int floor_log2(int value) { return std::bit_width<unsigned>(std::max(value, 1)) - 1; }

/// What two blocks on one multiprocessor can have between them.
constexpr int kPairBytes = 226 << 10;

/// The most that a block needs beside its rings and entries.
constexpr int table_bytes(int slots) {
  return slots * static_cast<int>(sizeof(GroupSlots) + 8) + 768;
}

template <class Decoder>
constexpr int ring_stage_bytes(int width) {
  return Decoder::kCodeBytes + side_bytes<Decoder>(width);
}

/// Narrow groups leave more shared memory for weights. An expert with more slots than the width
/// is read once for each of its groups, which cannot cost more than if they were different experts.
template <class Decoder>
int group_width(const core::Layer& layer, const core::Batch& batch) {
  const int likely = 2 * batch.slots() <= layer.subset.total ? 4 : kMaxGroupSlots;
  int width = std::min<int>(std::bit_ceil<unsigned>(batch.tokens), likely);
  constexpr int kMaxTableBytes = table_bytes(kMaxSlots) + kMaxSlots * sizeof(Entry);
  while (kMaxTableBytes + 2 * kWarps * ring_stage_bytes<Decoder>(width) > kPairBytes) width /= 2;
  return width;
}

/// The largest team, of at most `most` warps, that shares a job's stages evenly.
int team_shift(int cols, int most) {
  const unsigned stages = core::ceil_div(cols, kStageCols);
  const int even = cols % kStageCols == 0 ? std::countr_zero(stages) : 0;
  // With many stages, one more for some warps matters little.
  return std::min(floor_log2(most), std::max(even, floor_log2(stages / 8)));
}

/// Fills in what both kernels share, lays out the shared memory, and launches. `room` is the shared
/// memory that the predecessor's block leaves. It returns what this kernel's block leaves.
template <class Decoder>
int launch(const Queue& queue, void (*kernel)(Params), Params params, const Buffers& buffers,
           int entries, int room) {
  const int slots = params.batch.slots();
  params.h = buffers.h;
  params.h_stride = buffers.h_stride;
  params.cues = buffers.cues;
  const int stages = kWarps * params.stream.depth;
  int used = stages * Decoder::kCodeBytes;
  const auto take = [&](std::size_t bytes) {
    return std::exchange(used, used + core::round_up(static_cast<int>(bytes), 16));
  };
  params.layout = {.members = take(slots * sizeof(GroupSlots)),
                   .expert = take(slots * sizeof(std::int16_t)),
                   .slot_expert = take(slots * sizeof(std::int16_t)),
                   .count = take(sizeof(int)),
                   .weights = take(slots * sizeof(float)),
                   .entries = take(entries * sizeof(Entry)),
                   .barriers = take(stages * sizeof(StageBarriers)),
                   .sides = (used = core::round_up(used, 128))};
  int bytes = used + stages * side_bytes<Decoder>(params.stream.group_width);
  // Two blocks of down on a multiprocessor would leave another idle. So a block either fits beside
  // gate_up's, which is already on each of them, or asks for more than half.
  if (bytes > room) bytes = std::max(bytes, kPairBytes / 2 + 128);
  queue.launch(kernel, {params.blocks, kThreads, static_cast<std::size_t>(bytes)}, params);
  return kPairBytes - bytes;
}

template <class Decoder>
int launch_gate_up(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                   const Buffers& buffers, const core::Array& x) {
  const int width = group_width<Decoder>(layer, batch);
  const int stage_bytes = ring_stage_bytes<Decoder>(width);
  // A third stage is worth having only while down's two still fit beside it.
  const int depth = (3 + 2) * kWarps * stage_bytes < kPairBytes ? 3 : 2;
  return launch<Decoder>(
      queue, gate_up_kernel<Decoder>,
      {.stream = {.activations = static_cast<const std::uint16_t*>(x.data),
                  .activation_stride = x.row_stride,
                  .slots_per_row = batch.top_k,
                  .cols = core::round_up(layer.hidden(), 8),
                  .team_shift = team_shift(buffers.x_stride, kMaxTeamWarps),
                  .group_width = width,
                  .depth = depth},
       .tiles = buffers.h_stride / (layer.activation.gated ? kSetRows : kTileRows),
       .blocks = std::min(queue.sms(), kMaxBlocks),
       .batch = batch,
       .layer = layer},
      buffers, 2 * kWarps * width, kPairBytes);
}

template <class Decoder>
void launch_down(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                 const Buffers& buffers, int room) {
  const int width = group_width<Decoder>(layer, batch);
  const int tiles = core::ceil_div(layer.hidden(), kTileRows);
  // As few blocks as take the same number of turns, so that they all finish together.
  const int blocks =
      core::ceil_div(tiles, core::ceil_div(tiles, std::min(queue.sms(), kMaxBlocks)));
  const int shift =
      team_shift(buffers.h_stride, std::min(kMaxTeamWarps, kMaxSlots / batch.slots()));
  const int tile_entries = batch.slots() << shift;
  // Each round ends in a barrier, so it gets all the entries that fit beside gate_up.
  const int spare =
      room - table_bytes(batch.slots()) - 2 * kWarps * ring_stage_bytes<Decoder>(width);
  const int entries = spare > 0 ? spare / static_cast<int>(sizeof(Entry)) : kMaxSlots;
  const int round =
      std::clamp(std::min(entries, kMaxSlots) / tile_entries, 1, core::ceil_div(tiles, blocks));
  launch<Decoder>(queue, down_kernel<Decoder>,
                  {.stream = {.activations = buffers.h,
                              .activation_stride = buffers.h_stride,
                              .cols = buffers.h_stride,
                              .team_shift = shift,
                              .group_width = width,
                              .depth = 2},
                   .tiles = tiles,
                   .blocks = blocks,
                   .round = round,
                   .batch = batch,
                   .layer = layer},
                  buffers, round * tile_entries, room);
}

bool gate_up_takes_words(const core::Layer& layer) {
  return Fp8Words::takes(layer.gate, layer.experts()) && Fp8Words::takes(layer.up, layer.experts());
}

}  // namespace

bool is_vectorized(const core::Layer& layer) {
  return gate_up_takes_words(layer) && Fp8Words::takes(layer.down, layer.experts());
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

void run(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
         std::byte* workspace) {
  core::Arena arena(workspace);
  const Buffers buffers(arena, layer, batch.tokens, batch.top_k);
  const bool a8 = layer.precision == Precision::a8;

  core::Array x = batch.x.values;
  if (x.dtype != DType::bf16 || !x.is_aligned(16) || layer.hidden() % 8 != 0 || a8) {
    stage(queue, {batch.x, buffers.x, batch.tokens, layer.hidden(), buffers.x_stride,
                  layer.rounds(x.dtype), layer.down.format});
    x = {buffers.x, buffers.x_stride, 1, DType::bf16};
  }
  const int room = gate_up_takes_words(layer)
                       ? launch_gate_up<Fp8Words>(queue, layer, batch, buffers, x)
                       : launch_gate_up<Elementwise>(queue, layer, batch, buffers, x);
  if (a8) {
    const core::Rows h{{buffers.h, buffers.h_stride, 1, DType::bf16}, {}};
    stage(queue, {h, buffers.h, batch.slots(), buffers.h_stride, buffers.h_stride, true,
                  layer.down.format});
  }
  if (Fp8Words::takes(layer.down, layer.experts())) {
    launch_down<Fp8Words>(queue, layer, batch, buffers, room);
  } else {
    launch_down<Elementwise>(queue, layer, batch, buffers, room);
  }
}

}  // namespace octomoe::cuda::decode
