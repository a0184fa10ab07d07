#include "cuda/plan.h"

#include <algorithm>

#include "cuda/decode/decode.h"
#include "cuda/sm90/pipeline.h"
#include "cuda/sm90/schedule.h"

namespace octomoe::cuda {
namespace {

constexpr const char* kTuned = "as tuned";

/// Whether the decode kernels, with 16-bit activations, are within 2% of the wgmma pipeline. They
/// start sooner, but every block groups all the slots, and an expert is read again for every eight
/// rows, which skewed routing makes likely once the mean is over two.
bool decode_is_as_fast(const core::Layer& layer, int tokens, int top_k) {
  return std::int64_t{tokens} * top_k <= 2 * std::min<std::int64_t>(128, layer.subset.total);
}

core::Choice decode_choice(const core::Layer& layer, int top_k, const char* reason) {
  const bool a8 = layer.precision == Precision::a8;
  return {.kernel = decode::is_vectorized(layer) ? "decode_mma" : "decode_mma_bytewise",
          .reason = reason,
          .precision = a8 ? Precision::a8 : Precision::a16,
          .chunk_tokens =
              (layer.batch_invariant ? decode::kMaxInvariantSlots : decode::kMaxSlots) / top_k,
          .variant = static_cast<int>(Pipeline::decode),
          .tuning = {.decode = true}};
}

}  // namespace

core::Choice plan(const core::Layer& layer, int tokens, int top_k, const Tuning& tuning) {
  if (layer.batch_invariant) {
    return decode_choice(layer, top_k, "batch_invariant; each chunk reads the weights again");
  }
  if (const char* obstacle = sm90::obstacle(layer)) return decode_choice(layer, top_k, obstacle);
  if (layer.precision == Precision::a16) {
    return decode_choice(layer, top_k, "precision is a16; each chunk reads the weights again");
  }
  if (layer.precision == Precision::automatic &&
      tuning.decode.value_or(decode_is_as_fast(layer, tokens, top_k))) {
    return decode_choice(
        layer, top_k,
        tuning.decode ? kTuned : "few rows for each expert, so weight traffic is the limit");
  }
  const char* reason = layer.precision == Precision::a8
                           ? "precision is a8"
                           : "enough rows for each expert for FP8 tensor cores to be faster";
  // Equal chunks, so that the last is not a sliver that reads all the weights for a few tokens.
  const auto chunks = core::ceil_div<std::int64_t>(tokens, sm90::max_chunk_tokens(layer, top_k));
  const auto chunk_tokens = core::ceil_div<std::int64_t>(tokens, chunks);
  const sm90::Choices choices = sm90::choose(layer, chunk_tokens * top_k, tuning);
  return {.kernel = "sm90_wgmma",
          .reason = tuning.chooses() ? kTuned : reason,
          .precision = Precision::a8,
          .chunk_tokens = static_cast<int>(chunk_tokens),
          .variant = static_cast<int>(Pipeline::wgmma),
          .tuning = {tokens, top_k, false, choices.pair_blocks, choices.sort_x, choices.keep_in_l2,
                     choices.combine_early}};
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  const std::size_t decode_bytes =
      decode::workspace_bytes(layer, std::min(tokens, decode::kMaxSlots / top_k), top_k);
  if (sm90::obstacle(layer) != nullptr || layer.precision == Precision::a16 ||
      layer.batch_invariant) {
    return decode_bytes;
  }
  const int chunk = std::min(tokens, sm90::max_chunk_tokens(layer, top_k));
  return std::max(decode_bytes, sm90::workspace_bytes(layer, chunk, top_k));
}

}  // namespace octomoe::cuda
