#include "cuda/plan.h"

#include <algorithm>

#include "cuda/general/plan.h"
#include "cuda/sm90/plan.h"
#include "cuda/sm90/schedule.h"
#include "cuda/stream/plan.h"

namespace octomoe::cuda {
namespace {

constexpr const char* kTuned = "as tuned";

/// What takes the batches that the decode kernels do not.
struct Workhorse {
  Precision precision;
  const char* obstacle;  ///< Why that is the general pipeline, or null if it is wgmma's.
  bool staged = false;   ///< Whether the general pipeline has its staged GEMM.
};

/// Whether the planner is to round activations to 8 bits. A model with four-bit weights was seldom
/// made for that, so it has to ask.
bool chooses_a8(const core::Layer& layer, std::int64_t slots) {
  if (layer.batch_invariant) return false;
  switch (layer.precision) {
    case Precision::automatic:
      return core::facts_of(layer.down.format).bits == 8 && sm90::a8_is_faster(layer, slots);
    case Precision::fast: return sm90::a8_is_faster(layer, slots);
    case Precision::a16:
    case Precision::a8: return false;
  }
  __builtin_unreachable();
}

Workhorse workhorse(const core::Layer& layer, const Gpu& gpu, std::int64_t slots) {
  const Precision asked = layer.precision == Precision::a8 ? Precision::a8 : Precision::a16;
  if (gpu.arch != Arch::sm90 || gpu.shared_bytes < sm90::kSharedBytes) {
    const char* obstacle = general::staged_obstacle(layer);
    if (obstacle != nullptr) return {asked, obstacle};
    return {asked, "the GPU is no Hopper, or OCTOMOE_GPU_ISA is sm80", true};
  }
  if (chooses_a8(layer, slots) && sm90::obstacle(layer, Precision::a8) == nullptr) {
    return {Precision::a8, nullptr};
  }
  return {asked, sm90::obstacle(layer, asked)};
}

bool may_decode(const core::Layer& layer, const Workhorse& other) {
  const bool same_bits = other.obstacle == nullptr && stream::matches_wgmma(layer);
  return layer.precision != Precision::a8 && stream::takes(layer) &&
         (same_bits || !layer.batch_invariant);
}

/// Whether the decode kernels, with 16-bit activations, are within 2% of the wgmma pipeline. They
/// start sooner, but every block groups all the slots, and an expert is read again for every eight
/// rows, which skewed routing makes likely once the mean is over two. With up to 16 tokens that is
/// at most once more, for a few experts.
bool decode_is_as_fast(const core::Layer& layer, const Gpu& gpu, const Workhorse& other, int tokens,
                       int top_k) {
  const std::int64_t slots = std::int64_t{tokens} * top_k;
  // They expand four-bit weights more slowly, which outweighs their start from about here.
  const double most_four_bit_weights = gpu.outruns_expansion() ? 3.2e8 : 6.4e8;
  const double used =
      std::min(static_cast<double>(slots) / static_cast<double>(layer.subset.total), 1.0);
  const double weights = 3 * used * layer.experts() * layer.hidden() * layer.intermediate();
  if (core::facts_of(layer.down.format).bits == 4 && weights > most_four_bit_weights &&
      other.obstacle == nullptr) {
    return false;
  }
  // Within 99 KB, that many slots leave them too narrow a group, or too few warps for four bits.
  const bool is_cramped = other.staged && core::facts_of(layer.down.format).bits != 8;
  const int mean = tokens <= 16 ? 4 : is_cramped ? 1 : 2;
  return slots <= std::min<std::int64_t>(256, mean * layer.subset.total);
}

/// Equal chunks, so that the last is not a sliver that reads all the weights for a few tokens.
int equal_chunks(std::int64_t tokens, std::int64_t most) {
  return static_cast<int>(core::ceil_div(tokens, core::ceil_div(tokens, most)));
}

const char* wgmma_reason(const core::Layer& layer, Precision precision) {
  if (layer.precision == Precision::a8) {
    return sm90::has_8_bit_products(layer)
               ? "precision is a8"
               : "precision is a8, but with these scales the products are BF16";
  }
  if (precision == Precision::a8) {
    return "enough rows for each expert for 8-bit tensor cores to be faster";
  }
  if (sm90::gathers_scales(layer))
    return "the scales are gathered one by one; contiguous ones in groups of a power of two are "
           "faster";
  if (layer.batch_invariant && !stream::matches_wgmma(layer))
    return "batch_invariant, and with these weights the decode kernels give other bits";
  return stream::takes(layer) ? "too many rows for the decode kernels"
                              : "the decode kernels do not take these sizes or scales";
}

}  // namespace

core::Choice plan(const core::Layer& layer, const Gpu& gpu, int tokens, int top_k,
                  const Tuning& tuning) {
  const Workhorse other = workhorse(layer, gpu, std::int64_t{tokens} * top_k);
  if (tuning.decode.value_or(decode_is_as_fast(layer, gpu, other, tokens, top_k)) &&
      may_decode(layer, other)) {
    return {.kernel = "decode_mma",
            .reason =
                tuning.decode ? kTuned : "few rows for each expert, so weight traffic is the limit",
            .precision = Precision::a16,
            .chunk_tokens = stream::kMaxSlots / top_k,
            .variant = static_cast<int>(Pipeline::stream),
            .tuning = {.decode = true}};
  }
  const auto [precision, obstacle, staged] = other;
  if (obstacle != nullptr) {
    const char* plain = general::is_fp32(layer) ? "general_fp32" : "general_mma";
    return {.kernel = staged ? "sm80_mma" : plain,
            .reason = obstacle,
            .precision = precision,
            .chunk_tokens = equal_chunks(tokens, general::max_chunk_tokens(layer, top_k)),
            .variant = static_cast<int>(staged ? Pipeline::staged : Pipeline::general)};
  }
  const int chunk_tokens = equal_chunks(tokens, sm90::max_chunk_tokens(layer, precision, top_k));
  const sm90::Choices choices = sm90::choose(layer, sm90::arithmetic_of(layer, precision), gpu,
                                             std::int64_t{chunk_tokens} * top_k, tuning);
  return {.kernel = "sm90_wgmma",
          .reason = tuning.chooses() ? kTuned : wgmma_reason(layer, precision),
          .precision = precision,
          .chunk_tokens = chunk_tokens,
          .variant = static_cast<int>(Pipeline::wgmma),
          .tuning = {tokens, top_k, false, choices.pair_blocks, choices.sort_x, choices.keep_in_l2,
                     choices.combine_early}};
}

bool routes_itself(const core::Layer& layer, const core::Routing& routing, const core::Batch& batch,
                   const core::Choice& choice, const Gpu& gpu) {
  // Only one of its blocks works out the weights, for down.
  return static_cast<Pipeline>(choice.variant) == Pipeline::stream && gpu.arch == Arch::sm90 &&
         stream::takes_routing(layer, routing) && batch.weight_on == WeightOn::output;
}

std::size_t workspace_bytes(const core::Layer& layer, const Gpu& gpu, int tokens, int top_k) {
  const auto chunk = [&](int most) { return std::min(tokens, most); };
  const auto bytes_for = [&](std::int64_t slots) {
    const auto [precision, obstacle, staged] = workhorse(layer, gpu, slots);
    return obstacle != nullptr ? general::workspace_bytes(
                                     layer, chunk(general::max_chunk_tokens(layer, top_k)), top_k)
                               : sm90::workspace_bytes(
                                     layer, precision,
                                     chunk(sm90::max_chunk_tokens(layer, precision, top_k)), top_k);
  };
  // A smaller batch may get another precision.
  return std::max({stream::workspace_bytes(layer, chunk(stream::kMaxSlots / top_k), top_k),
                   bytes_for(1), bytes_for(std::int64_t{tokens} * top_k)});
}

}  // namespace octomoe::cuda
