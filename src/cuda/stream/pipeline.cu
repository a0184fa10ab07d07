// Planning and launching the decode kernels.
#include "cuda/stream/pipeline.h"

#include <bit>
#include <utility>

#include "core/arena.h"
#include "cuda/ops/ops.h"
#include "cuda/stream/down.cuh"
#include "cuda/stream/gate_up.cuh"

namespace octomoe::cuda::stream {
namespace {

/// More than any GPU has multiprocessors.
constexpr int kMaxBlocks = 256;

struct Buffers {
  int x_stride;
  int h_stride;
  std::uint16_t* x;
  std::uint16_t* h;
  RowType h_type;
  Cue* cues;

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k)
      : x_stride(core::round_up(layer.hidden(), kStepCols)),
        h_stride(core::round_up(layer.intermediate(), kStepCols)),
        x(arena.take<std::uint16_t>(tokens * x_stride)),
        h(arena.take<std::uint16_t>(tokens * top_k * h_stride)),
        h_type(layer.has_only(Format::fp16) ? RowType::quartets : RowType::bf16),
        cues(arena.take<Cue>(kMaxBlocks)) {}
};

int floor_log2(int value) { return std::bit_width<unsigned>(std::max(value, 1)) - 1; }

/// What two blocks on one multiprocessor can have between them.
constexpr int kTwoBlockBytes = 226 << 10;

/// The most that a block needs beside its rings and entries.
constexpr int table_bytes(int slots) {
  return slots * static_cast<int>(sizeof(GroupSlots) + 8) + 768;
}

constexpr int kMaxTableBytes = table_bytes(kMaxSlots) + kMaxSlots * sizeof(Entry);

template <class Weights>
constexpr int ring_stage_bytes(int width) {
  return Weights::kCodeBytes + side_bytes<Weights>(width);
}

/// Narrow groups leave more shared memory for weights. An expert with more slots than the width
/// is read once for each of its groups, which cannot cost more than if they were different experts.
template <class Weights>
int group_width(const core::Layer& layer, const core::Batch& batch) {
  const int likely = 2 * batch.slots() <= layer.subset.total ? 4 : kMaxGroupSlots;
  int width = std::min<int>(std::bit_ceil<unsigned>(batch.tokens), likely);
  while (kMaxTableBytes + 2 * kWarps * ring_stage_bytes<Weights>(width) > kTwoBlockBytes)
    width /= 2;
  return width;
}

struct Depths {
  int gate_up;
  int down;
};

/// The two kernels share a multiprocessor's stages, if each then has two. Otherwise each takes
/// enough to have 8 KiB of weights on their way to every warp.
template <class Weights>
Depths ring_depths(int width) {
  const int stage_bytes = kWarps * ring_stage_bytes<Weights>(width);
  const int shared = (kTwoBlockBytes - (8 << 10)) / stage_bytes;
  const int down = std::max(shared * 2 / 5, 2);
  if (shared >= 4) return {shared - down, down};
  const int alone = std::clamp((8 << 10) / Weights::kCodeBytes, 2,
                               (kTwoBlockBytes - kMaxTableBytes) / stage_bytes);
  return {alone, alone};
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
template <class Weights>
int launch(const Queue& queue, void (*kernel)(Params), Params params, const Buffers& buffers,
           int entries, int room) {
  const int slots = params.batch.slots();
  params.h = buffers.h;
  params.h_stride = buffers.h_stride;
  params.h_type = buffers.h_type;
  params.cues = buffers.cues;
  const int stages = kWarps * params.stream.depth;
  int used = stages * Weights::kCodeBytes;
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
  int bytes = used + stages * side_bytes<Weights>(params.stream.group_width);
  // Two blocks of down on a multiprocessor would leave another idle. So a block either fits beside
  // gate_up's, which is already on each of them, or asks for more than half.
  if (bytes > room) bytes = std::max(bytes, kTwoBlockBytes / 2 + 128);
  queue.launch(kernel, {params.blocks, kThreads, static_cast<std::size_t>(bytes)}, params);
  return kTwoBlockBytes - bytes;
}

template <class Weights>
int launch_gate_up(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                   const Buffers& buffers, const core::Array& x) {
  const int width = group_width<Weights>(layer, batch);
  return launch<Weights>(
      queue, gate_up_kernel<Weights>,
      {.stream = {.activations = static_cast<const std::uint16_t*>(x.data),
                  .activation_stride = x.row_stride,
                  .slots_per_row = batch.top_k,
                  .cols = layer.hidden(),
                  .team_shift = team_shift(buffers.x_stride, kMaxTeamWarps),
                  .group_width = width,
                  .depth = ring_depths<Weights>(width).gate_up,
                  .row_type = x.dtype == DType::fp16 ? RowType::fp16 : RowType::bf16},
       .tiles = buffers.h_stride / (layer.activation.gated ? kSetOutputs : kTileOutputs),
       .blocks = std::min(queue.sms(), kMaxBlocks),
       .batch = batch,
       .layer = layer},
      buffers, 2 * kWarps * width, kTwoBlockBytes);
}

template <class Weights>
void launch_down(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                 const Buffers& buffers, int room) {
  const int width = group_width<Weights>(layer, batch);
  const int tiles = core::ceil_div(layer.hidden(), kTileOutputs);
  // As few blocks as take the same number of turns, so that they all finish together.
  const int blocks =
      core::ceil_div(tiles, core::ceil_div(tiles, std::min(queue.sms(), kMaxBlocks)));
  const int shift =
      team_shift(buffers.h_stride, std::min(kMaxTeamWarps, kMaxSlots / batch.slots()));
  const int tile_entries = batch.slots() << shift;
  // Each round ends in a barrier, so it gets all the entries that fit beside gate_up.
  const int depth = ring_depths<Weights>(width).down;
  const int spare =
      room - table_bytes(batch.slots()) - depth * kWarps * ring_stage_bytes<Weights>(width);
  const int entries = spare > 0 ? spare / static_cast<int>(sizeof(Entry)) : kMaxSlots;
  const int round =
      std::clamp(std::min(entries, kMaxSlots) / tile_entries, 1, core::ceil_div(tiles, blocks));
  launch<Weights>(queue, down_kernel<Weights>,
                  {.stream = {.activations = buffers.h,
                              .activation_stride = buffers.h_stride,
                              .cols = buffers.h_stride,
                              .team_shift = shift,
                              .group_width = width,
                              .depth = depth,
                              .row_type = buffers.h_type},
                   .tiles = tiles,
                   .blocks = blocks,
                   .round = round,
                   .batch = batch,
                   .layer = layer},
                  buffers, round * tile_entries, room);
}

/// Calls visit(an object of the matrix's decoder).
template <class Visit>
void visit_weights(const core::Matrix& matrix, Visit visit) {
  core::visit_format(matrix.format, [&]<class F>(F) {
    const auto with = [&]<bool kZeros>(std::bool_constant<kZeros>) {
      if constexpr (F::kBits == 8) {
        if (!matrix.scales.constant_over_cols(kStepCols)) return visit(Weights<F, kZeros, true>{});
      }
      if constexpr (F::kBits < 32) visit(Weights<F, kZeros, F::kBits == 4>{});
    };
    if (matrix.zeros.data == nullptr) return with(std::false_type{});
    with(std::bool_constant<F::kZero != 0>{});
  });
}

bool takes_matrix(const core::Matrix& matrix, int experts) {
  const int bits = core::facts_of(matrix.format).bits;
  const core::Scales& scales = matrix.scales;
  const bool per_step = bits != 4 && scales.constant_over_cols(kStepCols);
  const bool per_lane =
      scales.constant_over_cols(kStepCols / 4) &&
      (scales.is_per_row() || (bits != 4 && scales.constant_over_rows(kSetOutputs)));
  return bits < 32 && matrix.is_aligned(16) && matrix.cols * bits % 128 == 0 &&
         matrix.rows % kSetOutputs == 0 && matrix.row_stride_bytes >> 31 == 0 &&
         matrix.has_near_scales(experts) && (per_step || per_lane);
}

}  // namespace

bool takes(const core::Layer& layer) {
  return layer.gate.is_scaled_like(layer.up) && takes_matrix(layer.gate, layer.experts()) &&
         takes_matrix(layer.up, layer.experts()) && takes_matrix(layer.down, layer.experts());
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
  core::Array x = batch.x.values;
  const DType dtype =
      layer.gate.format == Format::fp16 && x.dtype == DType::fp16 ? DType::fp16 : DType::bf16;
  if (x.dtype != dtype || !x.is_aligned(16) || batch.x.slab_rows != 0) {
    x = {buffers.x, buffers.x_stride, 1, dtype};
    convert(queue, {batch.x, x, batch.tokens, layer.hidden()});
  }
  int room = 0;
  visit_weights(layer.gate, [&]<class Weights>(Weights) {
    room = launch_gate_up<Weights>(queue, layer, batch, buffers, x);
  });
  visit_weights(layer.down, [&]<class Weights>(Weights) {
    launch_down<Weights>(queue, layer, batch, buffers, room);
  });
}

}  // namespace octomoe::cuda::stream
