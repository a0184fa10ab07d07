// Planning and launching the decode kernels, and staging activations that they cannot read in place.
#include "cuda/decode/decode.h"

#include <bit>
#include <utility>

#include "core/arena.h"
#include "cuda/decode/down.cuh"
#include "cuda/decode/gate_up.cuh"
#include "cuda/dependency.cuh"
#include "cuda/octet.cuh"

namespace octomoe::cuda::decode {
namespace {

/// The entries that a block of down has room for.
constexpr int kMaxEntries = kMaxSlots;

/// More than any GPU has multiprocessors.
constexpr int kMaxBlocks = 256;

struct Staging {
  core::Rows source;
  std::uint16_t* target;  ///< May be the source.
  int rows;
  int cols;
  int stride;
  bool round_to_fp8;
};

/// Rewrites rows as the GEMMs read them. With precision a8, it also rounds them to FP8's grid.
__global__ void __launch_bounds__(kMaxThreads) stage_kernel(const __grid_constant__ Staging job) {
  take_turn();
  const int pieces = core::ceil_div(job.stride, kWarpOctetCols);
  for_each_by_warp(job.rows * pieces, [&](int index) {
    const int row = index / pieces;
    const int col = index % pieces * kWarpOctetCols + lane_index() * 8;
    Octet values[1];
    load_octets(job.source.values, row, col, job.cols, values);
    float scale = 1;
    if (job.source.scales) {
      if (col < job.cols) scale = job.source.scales.at(row, col / core::kActivationBlock);
    } else if (job.round_to_fp8) {
      const QuantizedOctet quantized = quantize_block(values[0]);
      scale = quantized.scale;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[0][i] = core::fp8_to_float((i < 4 ? quantized.codes.x : quantized.codes.y) >> i % 4 * 8);
      }
    }
#pragma unroll
    for (float& value : values[0]) value *= scale;
    store_octet({job.target, job.stride, 1, DType::bf16}, row, col, job.stride, values[0]);
  });
}

void stage(const Queue& queue, const Staging& job) {
  const int warps = job.rows * core::ceil_div(job.stride, kWarpOctetCols);
  queue.launch(stage_kernel, {core::ceil_div(warps, 4), 4 * kWarp}, job);
}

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

/// Narrow groups leave more shared memory for weights. An expert with more slots than the width
/// is read once for each of its groups, which cannot cost more than if they were different experts.
int group_width(const core::Layer& layer, const core::Batch& batch) {
  const int likely = 2 * batch.slots() <= layer.subset.total ? 4 : kMaxGroupSlots;
  return std::min<int>(std::bit_ceil<unsigned>(batch.tokens), knob("WIDTH", likely));
}

/// The largest team, of at most `most` warps, that shares a job's stages evenly.
int team_shift(int cols, int most) {
  const unsigned stages = core::ceil_div(cols, kStageCols);
  // With many stages, one more for some warps matters little.
  return std::min(floor_log2(most), std::max(std::countr_zero(stages), floor_log2(stages / 8)));
}

/// Fills in what both kernels share, lays out the shared memory, and launches.
template <class Decoder>
int launch(const Queue& queue, void (*kernel)(Params), Params params, const Buffers& buffers,
            int warps, int entries, int beside) {
  const int slots = params.batch.slots();
  Stream& stream = params.stream;
  stream.stage_bytes = core::round_up(Decoder::kStageBytes + stream.group_width * kBf16RowBytes, 128);
  params.h = buffers.h;
  params.h_stride = buffers.h_stride;
  params.cues = buffers.cues;
  params.lead = knob("LEAD", 1);  // KNOB
  params.flags = knob("DF", 0);  // KNOB
  params.tag = knob("TAG", 0);  // KNOB
  int used = 0;
  const auto take = [&](std::size_t bytes) {
    return std::exchange(used, used + core::round_up(static_cast<int>(bytes), 16));
  };
  params.layout = {.members = take(slots * sizeof(GroupSlots)),
                   .expert = take(slots * sizeof(std::int16_t)),
                   .slot_expert = take(slots * sizeof(std::int16_t)),
                   .count = take(sizeof(int)),
                   .weights = take(slots * sizeof(float)),
                   .entries = take(entries * sizeof(Entry)),
                   .rings = core::round_up(used, 128)};
  int bytes = params.layout.rings + warps * stream.depth * stream.stage_bytes;
  if (beside == 0 || beside + bytes > 226 << 10) bytes = std::max(bytes, (113 << 10) + 128);
  queue.launch(kernel, {params.blocks, warps * kWarp, std::size_t(bytes)}, params);
  return bytes;
}

template <class Decoder>
int launch_gate_up(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                    const Buffers& buffers, const core::Array& x) {
  const int warps = knob("GW", 8);
  const int width = group_width(layer, batch);
  return launch<Decoder>(queue, gate_up_kernel<Decoder>,
                  {.stream = {.activations = static_cast<const std::uint16_t*>(x.data),
                              .activation_stride = x.row_stride,
                              .slots_per_row = batch.top_k,
                              .cols = buffers.x_stride,
                              .team_shift = team_shift(buffers.x_stride, knob("GS", 4)),
                              .group_width = width,
                              .depth = knob("GD", 2)},
                   .tiles = buffers.h_stride / (layer.activation.gated ? kSetRows : kTileRows),
                   .blocks = std::min(queue.sms(), kMaxBlocks),
                   .batch = batch,
                   .layer = layer},
                  buffers, warps, 2 * warps * width, 0);
}

template <class Decoder>
void launch_down(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                 const Buffers& buffers, int beside) {
  const int warps = knob("DW", 8);
  const int tiles = core::ceil_div(layer.hidden(), kTileRows);
  const int blocks = std::min(queue.sms(), kMaxBlocks);
  const int shift = team_shift(buffers.h_stride, std::min(knob("DS", 4), kMaxEntries / batch.slots()));
  const int tile_entries = batch.slots() << shift;
  const int round = std::clamp(knob("DE", 128) / tile_entries, 1, core::ceil_div(tiles, blocks));
  launch<Decoder>(queue, down_kernel<Decoder>,
                  {.stream = {.activations = buffers.h,
                              .activation_stride = buffers.h_stride,
                              .cols = buffers.h_stride,
                              .team_shift = shift,
                              .group_width = group_width(layer, batch),
                              .depth = knob("DD", 2)},
                   .tiles = tiles,
                   .blocks = blocks,
                   .round = round,
                   .batch = batch,
                   .layer = layer},
                  buffers, warps, round * tile_entries, beside);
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
  if (x.dtype != DType::bf16 || !x.is_aligned(16) || layer.hidden() % kStepCols != 0 || a8) {
    stage(queue, {batch.x, buffers.x, batch.tokens, layer.hidden(), buffers.x_stride, a8});
    x = {buffers.x, buffers.x_stride, 1, DType::bf16};
  }
  int beside;
  if (gate_up_takes_words(layer)) {
    beside = launch_gate_up<Fp8Words>(queue, layer, batch, buffers, x);
  } else {
    beside = launch_gate_up<Fp8Bytes>(queue, layer, batch, buffers, x);
  }
  if (a8) {
    const core::Rows h{{buffers.h, buffers.h_stride, 1, DType::bf16}, {}};
    stage(queue, {h, buffers.h, batch.slots(), buffers.h_stride, buffers.h_stride, true});
  }
  if (Fp8Words::takes(layer.down, layer.experts())) {
    launch_down<Fp8Words>(queue, layer, batch, buffers, beside);
  } else {
    launch_down<Fp8Bytes>(queue, layer, batch, buffers, beside);
  }
}

}  // namespace octomoe::cuda::decode
extern "C" __attribute__((visibility("default"))) void get_stamps(void* to) { cudaMemcpyFromSymbol(to, octomoe::cuda::decode::stamps, sizeof(octomoe::cuda::decode::stamps)); }  // KNOB
