// Sizing and launching the stream kernels. A file in instances/ compiles them for one format.
#pragma once

#include <bit>
#include <limits>
#include <utility>

#include "cuda/formats/lane_scales.h"
#include "cuda/stream/down.cuh"
#include "cuda/stream/gate_up.cuh"
#include "cuda/stream/pipeline.h"

namespace octomoe::cuda::stream {

inline RunPlan plan_runs(const Runs& runs) {
  const unsigned room = room_bytes(runs, kStageCols);
  const bool one_turn = room <= 2 * kRunWordBytes;
  return {room, one_turn ? runs.cols : 0, static_cast<int>(runs.end - runs.row_bytes - room)};
}

inline SourceRuns with_rooms(const MatrixRuns& runs) {
  return {runs, plan_runs(runs.scales), plan_runs(runs.zeros)};
}

inline int floor_log2(int value) { return std::bit_width<unsigned>(std::max(value, 1)) - 1; }

/// What two blocks on one multiprocessor can have between them.
inline constexpr int kTwoBlockBytes = 226 << 10;

/// The most that a block needs beside its rings and entries.
constexpr int table_bytes(int slots) {
  return slots * static_cast<int>(sizeof(GroupSlots) + 8) + 768;
}

inline constexpr int kMaxTableBytes = table_bytes(kMaxSlots) + kMaxSlots * sizeof(Entry);

template <class Weights>
constexpr int ring_stage_bytes(int width) {
  return Weights::kCodeBytes + side_bytes<Weights>(width);
}

/// Narrow groups leave more shared memory for weights. An expert with more slots than the width
/// is read once for each of its groups, which cannot cost more than if they were different experts.
template <class Weights>
int group_width(const core::Layer& layer, const core::Batch& batch) {
  const int likely = Weights::kLoadsItself ? (8 * batch.slots() <= layer.subset.total ? 2 : 4)
                     : 2 * batch.slots() <= layer.subset.total ? 4
                                                               : kMaxGroupSlots;
  int width = std::min<int>(std::bit_ceil<unsigned>(batch.tokens), likely);
  while (kMaxTableBytes + 2 * Weights::kMathWarps * ring_stage_bytes<Weights>(width) >
         kTwoBlockBytes)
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
  const int stage_bytes = Weights::kMathWarps * ring_stage_bytes<Weights>(width);
  const int shared = (kTwoBlockBytes - (8 << 10)) / stage_bytes;
  const int down = std::max(shared * 2 / 5, 2);
  const int most = Weights::kLoadsItself ? kMaxOwnDepth : std::numeric_limits<int>::max();
  if (shared >= 4) return {std::min(shared - down, most), std::min(down, most)};
  const int alone = std::clamp((8 << 10) / Weights::kCodeBytes, 2,
                               (kTwoBlockBytes - kMaxTableBytes) / stage_bytes);
  return {std::min(alone, most), std::min(alone, most)};
}

/// A block's rings, and the most entries that it has room for.
struct BlockPlan {
  int warps;  ///< Those that multiply.
  int width;
  Depths depths;
  int entries;
};

/// Each ring needs two stages, so wider groups leave room for fewer warps. On an H200 within 99 KB,
/// four slots beat two only from a mean of half a slot for each expert, and eight never won.
template <class Weights>
BlockPlan fit_block(const Call& call) {
  constexpr int kEntryBytes = sizeof(Entry);
  const int slots = call.batch.slots();
  const int free = call.queue.gpu().shared_bytes - table_bytes(slots);
  const auto depth = [&](int warps, int width) {
    const int entries = std::max({2 * warps * width, slots, std::min(kMaxTeamWarps * slots, 128)});
    return (free - entries * kEntryBytes) / (warps * ring_stage_bytes<Weights>(width));
  };
  const auto most_warps = [&](int width) {
    int warps = Weights::kMathWarps;
    while (warps > 2 && depth(warps, width) < 2) warps -= 2;
    return warps;
  };
  int width = std::min(group_width<Weights>(call.layer, call.batch), 4);
  if (width == 4 && 2 * slots <= call.layer.subset.total && most_warps(2) > most_warps(4))
    width = 2;
  while (width > 1 && most_warps(width) < kMaxTeamWarps) width /= 2;
  const int warps = most_warps(width);
  const int stages = std::min(depth(warps, width), Weights::kLoadsItself ? kMaxOwnDepth : 4);
  const int spare = free - stages * warps * ring_stage_bytes<Weights>(width);
  return {warps, width, {stages, stages}, std::min(spare / kEntryBytes, kMaxSlots)};
}

/// A team is a power of two, and the teams are whole.
inline int most_team_warps(const core::Layer& layer, const BlockPlan& block) {
  return layer.batch_invariant ? 1 : std::min(block.warps & -block.warps, kMaxTeamWarps);
}

template <class Weights>
BlockPlan plan_block(const Call& call) {
  if (kIsSm80<Weights>) return fit_block<Weights>(call);
  const int width = group_width<Weights>(call.layer, call.batch);
  return {Weights::kMathWarps, width, ring_depths<Weights>(width), kMaxSlots};
}

/// Four-bit jobs are limited by instructions, so this takes the team that leaves a block's `jobs`
/// the least time, in stages. Meeting at a job's end costs about one, and a last round with few
/// teams is quicker.
inline int quickest_team_shift(int warps, int stages, int most, int jobs) {
  const auto time = [&](int shift) {
    const int teams = warps >> shift;
    const double last_round =
        jobs % teams == 0 ? 0 : std::max(0.6, static_cast<double>(jobs % teams) / teams);
    return (jobs / teams + last_round) * (core::ceil_div(stages, 1 << shift) + 1);
  };
  int best = 0;
  for (int shift = 1; 1 << shift <= std::min(most, stages); ++shift) {
    if (time(shift) < time(best)) best = shift;
  }
  return best;
}

/// For other formats, the largest team that shares a job's stages evenly. It has at most `most`
/// warps.
template <class Weights>
int team_shift(int cols, int warps, int most, int jobs) {
  const unsigned stages = core::ceil_div(cols, kStageCols);
  if (Weights::Codes::kBits == 4) return quickest_team_shift(warps, stages, most, jobs);
  const int even = cols % kStageCols == 0 ? std::countr_zero(stages) : 0;
  // With many stages, one more for some warps matters little.
  return std::min(floor_log2(most), std::max(even, floor_log2(stages / 8)));
}

/// About how many groups the batch has.
inline int likely_groups(const core::Layer& layer, const core::Batch& batch) {
  return std::min<int>(
      core::ceil_div<std::int64_t>(batch.slots() * layer.experts(), layer.subset.total),
      layer.experts());
}

/// Fills in what both kernels share, lays out the shared memory, and launches. `room` is the shared
/// memory that the predecessor's block leaves. It returns what this kernel's block leaves.
template <class Weights, class KernelParams>
int launch(const Call& call, void (*kernel)(KernelParams), KernelParams params, int warps,
           int entries, int room) {
  const Buffers& buffers = call.buffers;
  const int slots = params.batch.slots();
  params.h = buffers.h;
  params.h_stride = buffers.h_stride;
  params.h_type = buffers.h_type;
  params.h_interleaved = core::facts_of(params.layer.down.format).bits == 4;
  params.cues = buffers.cues;
  params.stream.ordered = params.layer.batch_invariant;
  const int stages = warps * params.stream.depth;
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
                   .barriers = take(stages * sizeof(RingSlot)),
                   .sides = (used = core::round_up(used, 128))};
  int bytes = used + stages * side_bytes<Weights>(params.stream.group_width);
  // Two blocks of down on a multiprocessor would leave another idle. So a block either fits beside
  // gate_up's, which is already on each of them, or asks for more than half.
  if (!kIsSm80<Weights> && bytes > room) bytes = std::max(bytes, kTwoBlockBytes / 2 + 128);
  call.queue.launch_with_pdl(
      kernel, {params.blocks, warps * kRingThreads<Weights>, static_cast<std::size_t>(bytes)},
      params);
  return kTwoBlockBytes - bytes;
}

template <class Weights>
int launch_gate_up(const Call& call) {
  const auto& [queue, layer, batch, buffers, runs, x, routing, whole] = call;
  const BlockPlan block = plan_block<Weights>(call);
  const int tiles = buffers.h_stride / (layer.activation.gated ? kSetOutputs : kTileOutputs);
  const int blocks = std::min(queue.sms(), kMaxBlocks);
  const int jobs = core::ceil_div(likely_groups(layer, batch) * tiles, blocks);
  const Params params{
      .stream = {.activations = static_cast<const std::uint16_t*>(x.data),
                 .activation_stride = x.row_stride,
                 .slots_per_row = batch.top_k,
                 .cols = layer.hidden(),
                 .team_shift = team_shift<Weights>(buffers.x_stride, block.warps,
                                                   most_team_warps(layer, block), jobs),
                 .group_width = block.width,
                 .depth = block.depths.gate_up,
                 .row_type = x.dtype == DType::fp16 ? RowType::fp16 : RowType::bf16},
      .tiles = tiles,
      .blocks = blocks,
      .batch = batch,
      .layer = layer,
      .runs = {with_rooms(runs[0]), with_rooms(runs[1])}};
  const auto with = [&]<class KernelParams>(const KernelParams& all) {
    return launch<Weights>(call, gate_up_kernel<Weights, KernelParams>, all, block.warps,
                           2 * block.warps * block.width, kTwoBlockBytes);
  };
  if constexpr (!kIsSm80<Weights> && Weights::Codes::kFormat != Format::fp16) {
    // Routing borrows the rings, after Groups::latest.
    const int bytes = block.warps * block.depths.gate_up * Weights::kCodeBytes -
                      core::round_up(layer.experts(), 8) * static_cast<int>(sizeof(std::uint16_t));
    if (routing)
      return with(RoutingParams{params, {*routing, block.warps * kRingThreads<Weights>, bytes}});
  }
  return with(params);
}

inline SharedExpert shared_expert(const core::Block& block) {
  const core::Matrix& down = block.shared->down;
  return {block.h,
          static_cast<const float*>(block.shared_gate.logits.data),
          block.shared_scale,
          down.cols / 8 * core::facts_of(down.format).bits,
          with_lane_scales(down),
          block.shared_out};
}

template <class Weights>
void launch_down(const Call& call, int room) {
  const auto& [queue, layer, batch, buffers, runs, x, routing, whole] = call;
  const BlockPlan block = plan_block<Weights>(call);
  const int tiles = core::ceil_div(layer.hidden(), kTileOutputs);
  // As few blocks as take the same number of turns, so that they all finish together.
  const int blocks =
      core::ceil_div(tiles, core::ceil_div(tiles, std::min(queue.sms(), kMaxBlocks)));
  const int shift =
      team_shift<Weights>(buffers.h_stride, block.warps,
                          std::min(most_team_warps(layer, block), block.entries / batch.slots()),
                          likely_groups(layer, batch) * core::ceil_div(tiles, blocks));
  const int tile_entries = batch.slots() << shift;
  // Each round ends in a barrier, so it gets all the entries that fit beside gate_up.
  const int depth = block.depths.down;
  const int spare = room - table_bytes(batch.slots()) -
                    depth * block.warps * ring_stage_bytes<Weights>(block.width);
  const int entries =
      !kIsSm80<Weights> && spare > 0 ? spare / static_cast<int>(sizeof(Entry)) : block.entries;
  const int round =
      std::clamp(std::min(entries, kMaxSlots) / tile_entries, 1, core::ceil_div(tiles, blocks));
  const Params params{.stream = {.activations = buffers.h,
                                 .activation_stride = buffers.h_stride,
                                 .cols = buffers.h_stride,
                                 .team_shift = shift,
                                 .group_width = block.width,
                                 .depth = depth,
                                 .row_type = buffers.h_type},
                      .tiles = tiles,
                      .blocks = blocks,
                      .round = round,
                      .batch = batch,
                      .layer = layer,
                      .runs = {with_rooms(runs[2])}};
  const auto with = [&]<class KernelParams>(const KernelParams& all, int least_entries) {
    launch<Weights>(call, down_kernel<Weights, KernelParams>, all, block.warps,
                    std::max(round * tile_entries, least_entries), room);
  };
  if constexpr (!kIsSm80<Weights> && Weights::kLaneCols != LaneCols::half_runs) {
    if (whole)
      return with(SharingParams{params, shared_expert(*whole)},
                  block.warps * std::min(batch.tokens, kMaxGroupSlots));
  }
  with(params, 0);
}

/// Calls visit(an object of the Weights that read this matrix).
template <class F, Arch kArch, class Visit>
void visit_weights(const core::Matrix& matrix, bool ordered, Visit given) {
  const auto visit = [&]<class Plain>(Plain) {
    given(std::conditional_t<kArch == Arch::sm80, OnSm80<Plain>, Plain>{});
  };
  const auto with = [&]<bool kZeros>(std::bool_constant<kZeros>) {
    if constexpr (F::kBits == 8) {
      if (!matrix.scales.constant_over_cols(kStepCols))
        return visit(Weights<F, kZeros, Scaling::lanes>{});
    }
    if constexpr (F::kBits == 8 && kArch == Arch::sm90) {
      if (ordered) return visit(Weights<F, kZeros, Scaling::ordered>{});
    }
    if constexpr (F::kBits == 4) {
      visit(FourBitWeights<F, kZeros>{});
    } else {
      visit(Weights<F, kZeros, Scaling::sums>{});
    }
  };
  if (matrix.zeros.data == nullptr) return with(std::false_type{});
  with(std::bool_constant<F::kZero != 0>{});
}

template <class F, Arch kArch>
int Kernels<F, kArch>::gate_up(const Call& call) {
  int room = 0;
  visit_weights<F, kArch>(call.layer.gate, call.layer.batch_invariant,
                          [&]<class Weights>(Weights) { room = launch_gate_up<Weights>(call); });
  return room;
}

template <class F, Arch kArch>
void Kernels<F, kArch>::down(const Call& call, int room) {
  visit_weights<F, kArch>(call.layer.down, call.layer.batch_invariant,
                          [&]<class Weights>(Weights) { launch_down<Weights>(call, room); });
}

}  // namespace octomoe::cuda::stream
