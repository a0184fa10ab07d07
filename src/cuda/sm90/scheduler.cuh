// The scheduler warp claims work and describes it; the publisher announces finished gate/up items.
//
// Items are claimed from one atomic counter, all of gate/up before any of down. So a block only
// ever waits for work that a running block has claimed, and the kernel needs no promise that its
// blocks are resident together.
#pragma once

#include <cuda/atomic>

#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/placement.h"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

/// Fills in the item's header, and returns false if the ticket is void.
__device__ __forceinline__ bool place_item(const GemmParams& params, int tiles, int ticket,
                                           Item& item) {
  const Schedule& schedule = params.schedule;
  const core::Layer& layer = params.layer;
  const int gate_up_tickets =
      tiles * tickets_per_tile(schedule.gate_up_items, schedule.cluster_blocks);
  const bool down = ticket >= gate_up_tickets;
  if (down) ticket -= gate_up_tickets;
  const int columns = down ? schedule.down_items : schedule.gate_up_items;
  const int tile_tickets = tickets_per_tile(columns, schedule.cluster_blocks);
  if (ticket >= tiles * tile_tickets) {
    item.phase = Phase::stop;
    return true;
  }
  const TileOwner owner = params.buffers.tiles[ticket / tile_tickets];
  const int expert_tiles = core::ceil_div(owner.rows, kTileRows);
  const Placement at = place(ticket - owner.first_tile * tile_tickets, expert_tiles, columns,
                             schedule.cluster_blocks, cluster_rank());

  item.phase = down ? Phase::down : Phase::gate_up;
  item.expert = owner.expert;
  item.row_tile = owner.first_tile + at.tile;
  item.first_row = owner.first_row + at.tile * kTileRows;
  item.rows = min(kTileRows, owner.rows - at.tile * kTileRows);
  item.weights_read_once = expert_tiles <= schedule.cluster_blocks;
  item.weights_shared = at.shared;
  if (down) {
    const int all_tiles = core::ceil_div(layer.hidden(), kTileOutputs);
    int first_tile = at.column * schedule.down_span;
    if (at.lone) first_tile = min(first_tile, all_tiles - schedule.down_span);  // For equal steps.
    item.first_output = first_tile * kTileOutputs;
    item.output_tiles = min(schedule.down_span, all_tiles - first_tile);
    item.steps = params.operands[2].steps;
    item.has_output_terms = params.operands[2].output_terms;
    item.awaited_items =
        at.lone ? core::round_up(schedule.gate_up_items, 2) : schedule.gate_up_items;
  } else {
    item.first_output = at.column * (layer.activation.gated ? kHalfOutputs : kTileOutputs);
    item.output_tiles = 1;
    item.steps = params.operands[0].steps;
    item.has_output_terms = params.operands[0].output_terms || params.operands[1].output_terms;
    item.activation = layer.activation.of(owner.expert);
  }
  return at.column < columns;
}

/// A cluster's first block claims each ticket, and passes it on. One thread calls this.
__device__ __forceinline__ void claim_item(const GemmParams& params, Shared& shared,
                                           Ring<kTickets> ring, Item& item) {
  Counters& counters = *params.buffers.counters;
  const int tiles = counters.tiles;
  const bool leads = cluster_rank() == 0;
  Barrier& sent = shared.ticket_sent[ring.index()];
  if (!leads) {
    sent.arrive_expecting(sizeof(int));
    sent.wait_long(ring.filled());
  }
  int ticket = 0;
  do {
    ticket = leads ? atomicAdd(&counters.next_ticket, 1) : shared.tickets[ring.index()];
  } while (!place_item(params, tiles, ticket, item));
  if (!leads) {
    arrive_at_peer(shared.ticket_read[ring.index()]);
  } else if (params.schedule.cluster_blocks == 2) {
    shared.ticket_read[ring.index()].wait_long(ring.emptied());
    send_to_peer(shared.tickets[ring.index()], ticket, sent);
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
  for (int index = 0; index < 2 * item.output_tiles; ++index) {
    const int tile = index / 2;
    const int half = index % 2;
    const Operand& operand = half_operand(params, item.phase, half);
    const core::Matrix& matrix = operand.matrix;
    const core::Scales& scales = matrix.scales;
    const int first_row =
        half_row(is_paired(params, item.phase), item.first_output + tile * kTileOutputs, half);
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
      item.output_terms(tile)[half * kHalfOutputs + output] =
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
    if (lane_index() == 0) claim_item(params, shared, {ring.count}, item);
    __syncwarp();
    const Phase phase = item.phase;
    if (phase != Phase::stop) describe_item(params, item);
    if (phase == Phase::down && lane_index() == 0) {
      const auto done = gate_up_done(params, item.row_tile);
      while (done.load(::cuda::memory_order_acquire) != item.awaited_items) {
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
