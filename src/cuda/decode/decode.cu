// Planning and launching the decode kernels, and staging activations that they cannot read in place.
#include "cuda/decode/decode.h"

#include <bit>
#include <utility>

#include "core/arena.h"
#include "cuda/decode/gemms.cuh"
#include "cuda/dependency.cuh"
#include "cuda/octet.cuh"

namespace octomoe::cuda::decode {
namespace {

/// The entries that a block has room for.
constexpr int kMaxEntries = kMaxSlots;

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

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k)
      : x_stride(core::round_up(layer.hidden(), kStepCols)),
        h_stride(core::round_up(layer.intermediate(), kStepCols)),
        x(arena.take<std::uint16_t>(tokens * x_stride)),
        h(arena.take<std::uint16_t>(tokens * top_k * h_stride)) {}
};

int floor_log2(int value) { return std::bit_width<unsigned>(std::max(value, 1)) - 1; }

/// Narrow groups leave more shared memory for weights. An expert with more slots than the width
/// is read once for each of its groups, which cannot cost more than if they were different experts.
int group_width(const core::Layer& layer, const core::Batch& batch) {
  const int likely = 2 * batch.slots() <= layer.subset.total ? 4 : kMaxGroupSlots;
  return std::min<int>(std::bit_ceil<unsigned>(batch.tokens), likely);
}

/// Lays out the shared memory for rounds of `jobs` jobs and `entries` entries, and launches.
template <class Decoder>
void launch(const Queue& queue, void (*kernel)(Params<Decoder>), Params<Decoder> params, int warps,
            int jobs, int entries) {
  const int slots = params.batch.slots();
  int used = 0;
  const auto take = [&](std::size_t bytes) {
    return std::exchange(used, used + core::round_up(static_cast<int>(bytes), 16));
  };
  params.layout = {.members = take(slots * sizeof(GroupSlots)),
                   .expert = take(slots * sizeof(std::int16_t)),
                   .slot_expert = take(slots * sizeof(std::int16_t)),
                   .count = take(sizeof(int)),
                   .jobs = take(jobs * sizeof(Job)),
                   .weights = take(slots * sizeof(float)),
                   .entries = take(entries * sizeof(Entry)),
                   .rings = core::round_up(used, 128)};
  const std::size_t ring_bytes = warps * params.stream.depth * params.stream.stage_bytes();
  const std::size_t scratch_bytes = params.layer.experts() * sizeof(*Groups::latest);
  queue.launch(kernel,
               {params.blocks, warps * kWarp, params.layout.rings + std::max(ring_bytes, scratch_bytes)},
               params);
}

template <class Decoder>
void launch_gate_up(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                    const Buffers& buffers, const core::Array& x) {
  const int warps = knob("GW", 8);
  const int width = group_width(layer, batch);
  const int steps = buffers.x_stride / kStepCols;
  const int team_shift = floor_log2(std::min({steps, warps & -warps, knob("GS", 8)}));
  const int tiles = buffers.h_stride / (layer.activation.gated ? kSetRows : kTileRows);
  const int blocks = queue.blocks(queue.sms() * knob("GB", 2));
  const int job_entries = width << team_shift;
  const int round = std::min({knob("GE", 512) / job_entries, warps * kWarp,
                              core::ceil_div(batch.slots() * tiles, blocks)});
  const Stream<Decoder> stream{{layer.gate, layer.up}, static_cast<const std::uint16_t*>(x.data),
                               x.row_stride, batch.top_k, steps, team_shift, width, knob("GD", 2)};
  launch<Decoder>(queue, gate_up_kernel,
                  {stream, {}, batch, layer, buffers.h, buffers.h_stride, tiles, blocks, round}, warps,
                  round, round * job_entries);
}

template <class Decoder>
void launch_down(const Queue& queue, const core::Layer& layer, const core::Batch& batch,
                 const Buffers& buffers) {
  const int tiles = core::ceil_div(layer.hidden(), kTileRows);
  const int warps = knob("DW", tiles <= queue.sms() && std::is_same_v<Decoder, Fp8Words> ? 16 : 8);
  const int block_tiles = core::ceil_div(tiles, queue.blocks(queue.sms() * knob("DB", 2)));
  const int blocks = core::ceil_div(tiles, block_tiles);
  const int steps = buffers.h_stride / kStepCols;
  const int team_shift = floor_log2(
      std::min({steps / knob("DS", 2), warps & -warps, kMaxEntries / (batch.slots() * block_tiles)}));
  const int tile_entries = batch.slots() << team_shift;
  const int round = std::min({kMaxEntries / tile_entries, block_tiles, kWarp});
  const Stream<Decoder> stream{{layer.down, layer.down}, buffers.h, buffers.h_stride, 1, steps,
                               team_shift, group_width(layer, batch), knob("DD", 2)};
  launch<Decoder>(queue, down_kernel,
                  {stream, {}, batch, layer, buffers.h, buffers.h_stride, tiles, blocks, round}, warps,
                  round * batch.slots(), round * tile_entries);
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
  if (gate_up_takes_words(layer)) {
    launch_gate_up<Fp8Words>(queue, layer, batch, buffers, x);
  } else {
    launch_gate_up<Fp8Bytes>(queue, layer, batch, buffers, x);
  }
  if (a8) {
    const core::Rows h{{buffers.h, buffers.h_stride, 1, DType::bf16}, {}};
    stage(queue, {h, buffers.h, batch.slots(), buffers.h_stride, buffers.h_stride, true});
  }
  if (Fp8Words::takes(layer.down, layer.experts())) {
    launch_down<Fp8Words>(queue, layer, batch, buffers);
  } else {
    launch_down<Fp8Bytes>(queue, layer, batch, buffers);
  }
}

}  // namespace octomoe::cuda::decode
