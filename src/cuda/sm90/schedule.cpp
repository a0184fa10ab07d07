#include "cuda/sm90/schedule.h"

#include <algorithm>

#include "cuda/sm90/shape.h"

namespace octomoe::cuda::sm90 {
namespace {

// Sizes of partial results, each where the faster choice changed on an H100 and an H200.
constexpr std::int64_t kKeptBytes = 500'000'000;     ///< Up to here, asking L2 to keep them helps.
constexpr std::int64_t kPackedBytes = 250'000'000;   ///< From here, 8 bits beat that and bands.
constexpr std::int64_t kResidentBytes = 24'000'000;  ///< Up to here it does keep them.
constexpr std::int64_t kMaxBandBytes = 17'000'000;   ///< Beside the next band, h and the weights.
constexpr std::int64_t kBestBandBytes = 10'000'000;

/// A band's items may be this short, though scheduling then shows.
constexpr int kMinBandItemSteps = 3;

/// Longer combine items hold up the weights behind them, and shorter ones the scheduler.
constexpr int kCombineSteps = 6;

int gate_up_items(const core::Layer& layer) {
  return core::ceil_div(layer.intermediate(), layer.activation.gated ? kHalfOutputs : kTileOutputs);
}

int down_tiles(const core::Layer& layer) { return core::ceil_div(layer.hidden(), kTileOutputs); }

/// The partial results of one output tile, in all the rows. With less L2 than an H100's, as in a
/// part of one, they count for as much more.
std::int64_t tile_bytes(const core::Layer& layer, const Gpu& gpu, std::int64_t slots) {
  constexpr std::int64_t kWholeL2Bytes = 50 << 20;
  return std::max<std::int64_t>(slots * layer.experts() / layer.subset.total, 1) * kPieceBytes *
         kWholeL2Bytes / std::min(gpu.l2_bytes, kWholeL2Bytes);
}

/// Whether the partial results leave L2, and cost about as much as the products that make them.
bool partials_matter(const core::Layer& layer, const Gpu& gpu, std::int64_t slots, int most_steps) {
  return steps(layer.intermediate()) <= most_steps &&
         tile_bytes(layer, gpu, slots) * down_tiles(layer) > kResidentBytes;
}

}  // namespace

Choices choose(const core::Layer& layer, Arithmetic arithmetic, const Gpu& gpu, std::int64_t slots,
               const Tuning& tuning) {
  const std::int64_t partial_bytes = tile_bytes(layer, gpu, slots) * down_tiles(layer);
  const bool may_pack = arithmetic.scales_blocks() && !layer.batch_invariant &&
                        steps(layer.intermediate()) <= kMinItemSteps;
  const bool packing_pays = may_pack && partial_bytes > kPackedBytes;
  const std::int64_t expert_rows = slots / layer.subset.total;
  // Once many experts have more than one row tile, the limit is no longer memory but the link
  // between L2's two halves, which weights cross twice as often if two blocks each load them.
  const bool fills_tiles = expert_rows >= kTileRows - 16;
  // Four-bit weights are little traffic, and a paired block expands them all even for a few rows.
  const bool four_bits = core::facts_of(layer.down.format).bits == 4;
  const bool pairs_pay = four_bits ? expert_rows / kTileRows >= 3 : fills_tiles;
  // A gathered wide stage takes a quarter longer than one by TMA, which outweighs a copy of x when
  // each row is loaded for many items.
  const bool copy_pays = fills_tiles && gate_up_items(layer) >= 8;
  // A combine item spends as long on a skipped slot as on any. With more rows, bands of one tile
  // lose more by parting the blocks that shared weights than they save.
  // With four-bit weights, the math warps have time for it only while they wait for memory.
  const bool has_time = !four_bits || (!gpu.outruns_expansion() && expert_rows <= 8);
  const bool bands_pay = has_time && partials_matter(layer, gpu, slots, kMinItemSteps) &&
                         tile_bytes(layer, gpu, slots) <= kMaxBandBytes &&
                         layer.experts() == layer.subset.total && expert_rows <= kTileRows * 3 / 2;
  const bool keep_in_l2 = tuning.keep_in_l2.value_or(partial_bytes <= kKeptBytes && !packing_pays);
  const bool combine_early = tuning.combine_early.value_or(bands_pay && !packing_pays);
  return {.pair_blocks = tuning.pair_blocks.value_or(pairs_pay) && layer.max_sms != 1,
          .sort_x = tuning.sort_x.value_or(copy_pays),
          .keep_in_l2 = keep_in_l2,
          .combine_early = combine_early,
          .packed = may_pack && !keep_in_l2 && !combine_early};
}

Schedule make_schedule(const core::Layer& layer, const Gpu& gpu, int slots, int terms,
                       const Choices& choices) {
  const int tiles = down_tiles(layer);
  const auto span_for = [&](int item_steps) {
    return std::min({core::ceil_div(item_steps, steps(layer.intermediate())), tiles,
                     has_output_terms(layer.down)
                         ? max_term_tiles(core::facts_of(layer.down.format).bits == 4)
                         : tiles});
  };
  // At most a quarter, because the last band's combine hides behind nothing.
  const auto tiles_within = [&](std::int64_t bytes) {
    return static_cast<int>(
        std::clamp<std::int64_t>(bytes / tile_bytes(layer, gpu, slots), 1, std::max(tiles / 4, 1)));
  };
  int span = span_for(kMinItemSteps);
  int band_items = tiles;
  if (choices.combine_early) {
    const int band_tiles = tiles_within(kBestBandBytes);
    span = std::min(std::clamp(band_tiles / 2, span_for(kMinBandItemSteps), span),
                    tiles_within(kMaxBandBytes));
    band_items = band_tiles / span;
  }
  const int items = core::ceil_div(tiles, span);
  band_items = std::clamp(band_items, core::ceil_div(items, kMaxBands), items);

  const int cluster_blocks = choices.pair_blocks ? 2 : 1;
  const int combine_rows = std::max(kCombineSteps * kStagePieces / (band_items * span * terms), 1);
  return {
      .cluster_blocks = cluster_blocks,
      .gate_up_items = gate_up_items(layer),
      .down_items = items,
      .down_span = span,
      .bands = core::ceil_div(items, band_items),
      .band_items = band_items,
      .combine_rows = combine_rows,
      .combine_tickets = core::ceil_div(slots / terms, combine_rows * cluster_blocks),
      .mixes_phases = band_items == items && partials_matter(layer, gpu, slots, kMinItemSteps / 2)};
}

static_assert(kCombineSteps * kStagePieces <= kMaxCombineSlots);

}  // namespace octomoe::cuda::sm90
