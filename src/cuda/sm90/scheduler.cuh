// The scheduler warp claims work and describes it; the publisher announces finished items.
//
// Items are claimed from one atomic counter, in the order of order.h. So a block only ever waits
// for work that a running block has claimed, and the kernel needs no promise that its blocks are
// resident together. Only a caller who lets something else write the workspace can make such a wait
// endless, and the launch then fails.
#pragma once

#include <cuda/atomic>

#include "cuda/formats/codec.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/combine_item.cuh"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

using DeviceCounter = ::cuda::atomic_ref<int, ::cuda::thread_scope_device>;

__device__ __forceinline__ void place_combine(const GemmParams& params, int tiles, Turn turn,
                                              Item& item) {
  const Schedule& schedule = params.schedule;
  item.first_row = (turn.index * schedule.cluster_blocks + cluster_rank()) * schedule.combine_rows;
  item.rows = max(0, min(schedule.combine_rows, params.batch.out_rows() - item.first_row));
  item.first_output = turn.band * schedule.band_tiles() * kTileOutputs;
  item.awaited = &params.buffers.counters->down_done[turn.band];
  item.awaited_items = schedule.down_tickets(tiles, turn.band) * schedule.cluster_blocks;
  item.published = nullptr;
}

struct Location {
  TileOwner owner;
  Placement at;
};

__device__ __forceinline__ Location locate(const GemmParams& params, int tiles, Turn turn,
                                           int columns) {
  const Schedule& schedule = params.schedule;
  if (turn.phase == Phase::down && schedule.pairs_any_tiles()) {
    const int first = 2 * turn.index;
    const int tile = min(first + cluster_rank(), tiles - 1);  // An odd last one is done twice.
    const TileOwner owner = params.buffers.tiles[tile];
    const bool shared =
        first >= owner.first_tile && first + 1 < owner.first_tile + params.tiles_of(owner);
    return {owner, {tile - owner.first_tile, 0, shared, false}};
  }
  const int tile_tickets = tickets_per_tile(columns, schedule.cluster_blocks);
  const TileOwner owner = params.buffers.tiles[turn.index / tile_tickets];
  return {owner, place(turn.index - owner.first_tile * tile_tickets, params.tiles_of(owner),
                       columns, schedule.cluster_blocks, cluster_rank())};
}

/// Returns false if the ticket is void.
__device__ __forceinline__ bool place_product(const GemmParams& params, int tiles, Turn turn,
                                              Item& item) {
  const Schedule& schedule = params.schedule;
  const core::Layer& layer = params.layer;
  const bool down = turn.phase == Phase::down;
  const int columns = down ? schedule.columns(turn.band) : schedule.gate_up_items;
  const auto [owner, at] = locate(params, tiles, turn, columns);

  int* gate_up_done = params.buffers.gate_up_done + owner.first_tile + at.tile;
  item.expert = owner.expert;
  item.first_row = owner.first_row + at.tile * params.tile_rows;
  item.rows = min(params.tile_rows, owner.rows - at.tile * params.tile_rows);
  item.weights_read_once = params.tiles_of(owner) <= schedule.cluster_blocks;
  item.weights_shared = at.shared;
  if (down) {
    const int all_tiles = core::ceil_div(layer.hidden(), kTileOutputs);
    int first_tile = (turn.band * schedule.band_items + at.column) * schedule.down_span;
    if (at.lone) first_tile = min(first_tile, all_tiles - schedule.down_span);  // For equal steps.
    item.first_output = first_tile * kTileOutputs;
    item.output_tiles = min(schedule.down_span, all_tiles - first_tile);
    item.steps = params.operands[2].steps;
    item.has_output_terms = params.operands[2].output_terms;
    const bool was_lone = at.tile == params.tiles_of(owner) - 1 && at.tile % 2 == 0;
    item.awaited_items =
        schedule.gate_up_items +
        (was_lone && schedule.cluster_blocks == 2 ? schedule.gate_up_items % 2 : 0);
    item.awaited = gate_up_done;
    item.published =
        turn.band + 1 < schedule.bands ? &params.buffers.counters->down_done[turn.band] : nullptr;
    if (at.column >= columns && item.published) atomicAdd(item.published, schedule.cluster_blocks);
  } else {
    item.first_output = at.column * (layer.activation.gated ? kHalfOutputs : kTileOutputs);
    item.output_tiles = 1;
    item.steps = params.operands[0].steps;
    item.has_output_terms = params.operands[0].output_terms || params.operands[1].output_terms;
    item.activation = layer.activation.of(owner.expert);
    item.published = gate_up_done;
  }
  return at.column < columns;
}

/// Fills in the item's header, and returns false if the ticket is void.
__device__ __forceinline__ bool place_item(const GemmParams& params, int tiles, int ticket,
                                           Item& item) {
  const Schedule& schedule = params.schedule;
  const int gate_up_tickets =
      tiles * tickets_per_tile(schedule.gate_up_items, schedule.cluster_blocks);
  const Turn turn =
      params.phases == Phases::gate_up && ticket >= gate_up_tickets
          ? Turn{Phase::stop, 0, 0}
          : turn_of(schedule, tiles,
                    ticket + (params.phases == Phases::after_gate_up ? gate_up_tickets : 0));
  item.phase = turn.phase;
  if (turn.phase == Phase::combine) place_combine(params, tiles, turn, item);
  return turn.phase == Phase::stop || turn.phase == Phase::combine ||
         place_product(params, tiles, turn, item);
}

/// A cluster's first block claims each ticket, and passes it on. One thread calls this.
__device__ __forceinline__ void claim_item(const GemmParams& params, auto& shared,
                                           Ring<kTickets> ring, int tiles, Item& item) {
  Counters& counters = *params.buffers.counters;
  int& next =
      params.phases == Phases::after_gate_up ? counters.next_down_ticket : counters.next_ticket;
  const bool leads = cluster_rank() == 0;
  Mbarrier& sent = shared.ticket_sent[ring.index()];
  if (!leads) {
    sent.arrive_expect_tx(sizeof(int));
    sent.wait_or_trap(ring.filled());
  }
  int ticket = 0;
  while (true) {
    ticket = leads ? atomicAdd(&next, 1) : shared.tickets[ring.index()];
    if (place_item(params, tiles, ticket, item)) break;
    if (!leads) __trap();  // It was not void for the other block: see Mbarrier::wait_or_trap.
  }
  if (!leads) {
    arrive_at_peer(shared.ticket_read[ring.index()]);
  } else if (params.schedule.cluster_blocks == 2) {
    shared.ticket_read[ring.index()].wait_or_trap(ring.emptied());
    send_to_peer(shared.tickets[ring.index()], ticket, sent);
  }
}

/// Each lane of a quad takes one run of kScaleRows weight rows, and each quad every eighth step.
__device__ __forceinline__ void load_weight_scales(const GemmParams& params, Item& item) {
  const int run = lane_in_quad();
  const Operand& operand = half_operand(params, item.phase, run / 2);
  const core::Matrix& matrix = operand.matrix;
  const core::Scales& scales = matrix.scales;
  const int first_row = half_row(is_gated(params, item.phase), item.first_output, run / 2) +
                        run % 2 * kScaleRows - operand.lead_rows;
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
          scales.index(item.expert, max(row, 0),
                       max(operand.steps.remainder(step) * kStepCols - operand.lead_cols, 0)));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + 8 * i >= total) continue;
      item.weight_scales(first + 8 * i)[run] =
          operand.channel_scales ? 1.0F : core::scale_from_bits(bits[i], scales.dtype);
    }
  }
}

/// Scales for expanded weights are read in small pieces shortly before their use. This brings them
/// into L2, unless they are scattered or the weights would push them out again.
__device__ __forceinline__ void prefetch_weight_scales(const GemmParams& params, const Item& item) {
  if (!half_operand(params, item.phase, 0).evicts_early) return;
  const bool gated = is_gated(params, item.phase);
  const int rows = gated ? kHalfOutputs : item.output_tiles * kTileOutputs;
#pragma unroll 1
  for (int half = 0; half < (gated ? 2 : 1); ++half) {
    const core::Matrix& matrix = half_operand(params, item.phase, half).matrix;
    const core::Scales& scales = matrix.scales;
    const int first_row = min(item.first_output, matrix.rows - 1);
    const int last_row = min(first_row + rows, matrix.rows) - 1;
    const int bytes = core::size_bytes(scales.dtype);
    const std::int64_t begin = scales.row_index(item.expert, first_row) * bytes;
    const std::int64_t end = (scales.index(item.expert, last_row, matrix.cols - 1) + 1) * bytes;
    if (scales.data == nullptr || end - begin > std::int64_t{rows} * matrix.cols / 2) continue;
#pragma unroll 1
    for (std::int64_t at = begin + lane_index() * kLineBytes; at < end; at += kWarp * kLineBytes) {
      prefetch_line(static_cast<const char*>(scales.data) + at);
    }
  }
}

/// Outside the matrix both terms are zero, which makes those activations zero.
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
        half_row(is_gated(params, item.phase), item.first_output + tile * kTileOutputs, half) -
        operand.lead_rows;
    std::uint32_t scale_bits[kLaneOutputs] = {};
    std::uint32_t bias_bits[kLaneOutputs] = {};
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const int row = min(max(first_row + i * kWarp + lane_index(), 0), matrix.rows - 1);
      if (operand.channel_scales) {
        scale_bits[i] =
            core::load_scale_bits(scales.data, scales.dtype, scales.row_index(item.expert, row));
      }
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
          static_cast<unsigned>(first_row + output) < matrix.rows
              ? make_float2(scale, core::scale_from_bits(bias_bits[i], matrix.bias.dtype))
              : make_float2(0, 0);
    }
  }
}

template <class Tiles>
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
  if constexpr (Tiles::kArithmetic.scales_blocks()) {
    load_weight_scales(params, item);
  } else {
    prefetch_weight_scales(params, item);
  }
  if (HasGlobalScale<typename Tiles::Codes> && lane_index() < 2) {
    item.global_scales[lane_index()] =
        half_operand(params, item.phase, lane_index()).matrix.global_scale_at(item.expert);
  }
  if (Tiles::kArithmetic.expands() && params.rounds) {
#pragma unroll
    for (int half = 0; half < 2 && item.phase == Phase::gate_up; ++half) {
      reinterpret_cast<uint4*>(item.maxima(half))[lane_index()] = {};
    }
  }
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    item.source_row[i * kWarp + lane_index()] =
        has_sorted_rows(params, item.phase) ? sorted_row(i) : rows[i].token;
    item.routing_weight[i * kWarp + lane_index()] = rows[i].weight;
  }
  if constexpr (Tiles::kArithmetic.scales_whole_rows()) {
    const float* scales = (item.phase == Phase::down ? params.buffers.h : params.buffers.x).scales;
    float own[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) own[i] = scales[item.source_row[i * kWarp + lane_index()]];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) item.row_scales()[i * kWarp + lane_index()] = own[i];
  }
  if (item.has_output_terms) load_output_terms(params, item);
}

/// One warp runs this.
template <class Tiles>
__device__ __forceinline__ void schedule_items(const GemmParams& params, auto& shared) {
  const int tiles = params.buffers.counters->tiles;
  const int* finished_band = nullptr;  // Once any band has finished, so has all of gate/up.
  for (Ring<kItems> ring;; ring.advance()) {
    Item& item = shared.items[ring.index()].item;
    shared.item_free[ring.index()].wait(ring.emptied());
    // Claiming no earlier than needed leaves the last items to whichever blocks are free.
    shared.item_wanted.wait((ring.count + 1) % 2);
    if (lane_index() == 0) claim_item(params, shared, {ring.count}, tiles, item);
    __syncwarp();
    const Phase phase = item.phase;
    if (phase == Phase::combine) {
      describe_combine(params, item);
    } else if (phase != Phase::stop) {
      describe_item<Tiles>(params, item);
    }
    const bool waits = phase == Phase::combine ? item.awaited != finished_band
                                               : phase == Phase::down && !finished_band;
    if (waits && lane_index() == 0) {
      const DeviceCounter done(*item.awaited);
      const int awaited = item.awaited_items;
      poll_or_trap([&] { return done.load(::cuda::memory_order_acquire) >= awaited; });
    }
    if (phase == Phase::combine) finished_band = item.awaited;
    shared.item_ready[ring.index()].arrive();
    if (phase == Phase::stop) return;
  }
}

/// One thread runs this, so that the math warps never stall on a device-wide release.
__device__ __forceinline__ void publish_items(const GemmParams& params, auto& shared) {
  for (Ring<kItems> ring;; ring.advance()) {
    shared.item_done[ring.index()].wait(ring.filled());
    if (shared.items[ring.index()].item.phase == Phase::stop) return;
    int* published = shared.items[ring.index()].item.published;
    shared.item_free[ring.index()].arrive();
    if (published) DeviceCounter(*published).fetch_add(1, ::cuda::memory_order_release);
  }
}

}  // namespace octomoe::cuda::sm90
