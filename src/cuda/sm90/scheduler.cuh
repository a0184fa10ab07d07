// The scheduler warp claims work and describes it; the publisher announces finished gate/up items.
//
// Items are claimed from one atomic counter, all of gate/up before any of down. So a block only
// ever waits for work that a running block has claimed, and the kernel needs no promise that its
// blocks are resident together.
#pragma once

#include <cuda/atomic>

#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

struct Ticket {
  Phase phase;
  int index;  ///< Among the items of its phase.
};

__device__ __forceinline__ Ticket read_ticket(const Schedule& schedule, int tiles, int ticket) {
  const int index = ticket - tiles * schedule.gate_up_items;
  if (index < 0) return {Phase::gate_up, ticket};
  return {index < tiles * schedule.down_items ? Phase::down : Phase::stop, index};
}

/// Fills in the item's header. Within a panel of one expert's row tiles, neighbouring tickets take
/// the same weights, so that all but one of them find those in L2.
__device__ __forceinline__ void place_item(const GemmParams& params, Ticket ticket, Item& item) {
  const Schedule& schedule = params.schedule;
  const core::Layer& layer = params.layer;
  const bool down = ticket.phase == Phase::down;
  const int tile_items = down ? schedule.down_items : schedule.gate_up_items;
  const int near_tile = ticket.index / tile_items;
  const TileOwner owner = params.buffers.tiles[near_tile];
  const int expert_tiles = core::ceil_div(owner.rows, kTileRows);
  // Equal panels, so that a remainder does not read all the weights again for itself.
  const int full_panel =
      core::ceil_div(expert_tiles, core::ceil_div(expert_tiles, schedule.panel_tiles));
  const int panel = (near_tile - owner.first_tile) / full_panel * full_panel;
  const int panel_tiles = min(full_panel, expert_tiles - panel);
  const int in_panel = ticket.index - (owner.first_tile + panel) * tile_items;
  const int tile = panel + in_panel % panel_tiles;
  const int column = in_panel / panel_tiles;

  item.expert = owner.expert;
  item.row_tile = owner.first_tile + tile;
  item.first_row = owner.first_row + tile * kTileRows;
  item.rows = min(kTileRows, owner.rows - tile * kTileRows);
  item.weights_read_once = expert_tiles == 1;
  if (down) {
    item.first_output = column * schedule.down_span * kTileOutputs;
    item.output_tiles =
        min(schedule.down_span, core::ceil_div(layer.hidden() - item.first_output, kTileOutputs));
    item.steps = params.operands[2].steps;
    item.has_output_terms = params.operands[2].output_terms;
  } else {
    item.first_output = column * (layer.activation.gated ? kHalfOutputs : kTileOutputs);
    item.output_tiles = 1;
    item.steps = params.operands[0].steps;
    item.has_output_terms = params.operands[0].output_terms || params.operands[1].output_terms;
    item.activation = layer.activation.of(owner.expert);
  }
}

/// Each lane of a quad takes one run of kScaleRows weight rows, and each quad every eighth step.
__device__ __forceinline__ void load_weight_scales(const GemmParams& params, Item& item) {
  const int run = lane_in_quad();
  const Operand& operand = half_operand(params, item.phase, run / 2);
  const core::Matrix& matrix = operand.matrix;
  const core::Scales& scales = matrix.scales;
  const int first_row =
      half_row(is_paired(params, item.phase), item.first_output, run / 2) + run % 2 * kScaleRows;
  const int total = item.output_tiles * item.steps;

  constexpr int kInFlight = 4;
#pragma unroll 1
  for (int first = quad_index(); first < total; first += 8 * kInFlight) {
    std::uint32_t bits[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int step = first + 8 * i;
      if (step >= total) continue;
      const int row = min(first_row + operand.steps.quotient(step) * kTileOutputs, matrix.rows - 1);
      bits[i] = core::load_scale_bits(
          scales.data, scales.dtype,
          scales.index(item.expert, row, operand.steps.remainder(step) * kStepCols));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + 8 * i >= total) continue;
      item.weight_scales[first + 8 * i][run] =
          operand.channel_scales ? 1.0F : core::scale_from_bits(bits[i], scales.dtype);
    }
  }
}

/// Past the matrix's last row both terms are zero, which makes those activations zero.
__device__ __forceinline__ void load_output_terms(const GemmParams& params, Item& item) {
  constexpr int kLaneOutputs = kHalfOutputs / kWarp;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const Operand& operand = half_operand(params, item.phase, half);
    const core::Matrix& matrix = operand.matrix;
    const core::Scales& scales = matrix.scales;
    const int first_row = half_row(is_paired(params, item.phase), item.first_output, half);
    std::uint32_t scale_bits[kLaneOutputs];
    std::uint32_t bias_bits[kLaneOutputs] = {};
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const int row = min(first_row + i * kWarp + lane_index(), matrix.rows - 1);
      scale_bits[i] =
          core::load_scale_bits(scales.data, scales.dtype, scales.row_index(item.expert, row));
      if (!matrix.bias) continue;
      bias_bits[i] = core::load_scale_bits(matrix.bias.data, matrix.bias.dtype,
                                           matrix.bias.index(item.expert, row));
    }
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const int output = i * kWarp + lane_index();
      const float scale =
          operand.channel_scales ? core::scale_from_bits(scale_bits[i], scales.dtype) : 1.0F;
      item.output_terms[half * kHalfOutputs + output] =
          first_row + output < matrix.rows
              ? make_float2(scale, core::scale_from_bits(bias_bits[i], matrix.bias.dtype))
              : make_float2(0, 0);
    }
  }
}

__device__ __forceinline__ void describe_item(const GemmParams& params, Item& item) {
  constexpr int kLaneRows = kTileRows / kWarp;
  const auto sorted_row = [&](int i) {
    return item.first_row + min(i * kWarp + lane_index(), item.rows - 1);
  };
  SortedRow rows[kLaneRows] = {};
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    if (item.phase == Phase::gate_up) rows[i] = params.buffers.rows[sorted_row(i)];
  }
  load_weight_scales(params, item);
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    item.source_row[i * kWarp + lane_index()] =
        has_sorted_rows(params, item.phase) ? sorted_row(i) : rows[i].token;
    item.routing_weight[i * kWarp + lane_index()] = rows[i].weight;
  }
  if (item.has_output_terms) load_output_terms(params, item);
}

__device__ __forceinline__ auto gate_up_done(const Params& params, int row_tile) {
  return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(
      params.buffers.gate_up_done[row_tile]);
}

/// One warp runs this.
__device__ __forceinline__ void schedule_items(const GemmParams& params, Shared& shared) {
  for (Ring<kItems> ring;; ring.advance()) {
    Item& item = shared.items[ring.index()];
    shared.item_free[ring.index()].wait_long(ring.emptied());
    // Claiming no earlier than needed leaves the last items to whichever blocks are free.
    shared.item_wanted.wait_long((ring.count + 1) % 2);
    if (lane_index() == 0) {
      Counters& counters = *params.buffers.counters;
      const int tiles = counters.tiles;
      const Ticket ticket =
          read_ticket(params.schedule, tiles, atomicAdd(&counters.next_ticket, 1));
      item.phase = ticket.phase;
      if (ticket.phase != Phase::stop) place_item(params, ticket, item);
    }
    __syncwarp();
    const Phase phase = item.phase;
    if (phase != Phase::stop) describe_item(params, item);
    if (phase == Phase::down && lane_index() == 0) {
      const auto done = gate_up_done(params, item.row_tile);
      while (done.load(::cuda::memory_order_acquire) != params.schedule.gate_up_items) {
      }
    }
    shared.item_ready[ring.index()].arrive();
    if (phase == Phase::stop) return;
  }
}

/// One thread runs this, so that the math warps never stall on a device-wide release.
__device__ __forceinline__ void publish_items(const GemmParams& params, Shared& shared) {
  for (Ring<kItems> ring;; ring.advance()) {
    shared.item_done[ring.index()].wait_long(ring.filled());
    const Phase phase = shared.items[ring.index()].phase;
    if (phase == Phase::stop) return;
    const int row_tile = shared.items[ring.index()].row_tile;
    shared.item_free[ring.index()].arrive();
    if (phase == Phase::gate_up) {
      gate_up_done(params, row_tile).fetch_add(1, ::cuda::memory_order_release);
    }
  }
}

}  // namespace octomoe::cuda::sm90
