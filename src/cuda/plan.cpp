#include "cuda/plan.h"

#include <algorithm>
#include <cmath>

#include "cuda/decode/decode.h"
#include "cuda/sm90/pipeline.h"

namespace octomoe::cuda {
namespace {

constexpr const char* kTuned = "as tuned";

/// Whether the decode kernels, with 16-bit activations, are within 2% of the wgmma pipeline.
/// On an H100 they start sooner but, beyond four tokens, stream more slowly, so the two cross near
/// 500 MB of weights. They cross earlier if there are many slots, or experts get more than one
/// each.
bool decode_is_as_fast(const core::Layer& layer, int tokens, int top_k) {
  const std::int64_t total = layer.subset.total;
  if (std::int64_t{tokens} * top_k > std::min<std::int64_t>(128, total)) return false;
  const double unused =
      std::pow(1 - static_cast<double>(top_k) / static_cast<double>(total), tokens);
  const double expert_bytes =
      (layer.activation.gated ? 3.0 : 2.0) * layer.hidden() * layer.intermediate();
  return tokens <= 4 || (1 - unused) * layer.experts() * expert_bytes <= 500e6;
}

core::Choice decode_choice(const core::Layer& layer, int top_k, const char* reason) {
  const bool a8 = layer.precision == Precision::a8;
  return {.kernel = decode::is_vectorized(layer) ? "decode_mma" : "decode_mma_bytewise",
          .reason = reason,
          .precision = a8 ? Precision::a8 : Precision::a16,
          .chunk_tokens = decode::kMaxSlots / top_k,
          .variant = static_cast<int>(Pipeline::decode)};
}

}  // namespace

core::Choice plan(const core::Layer& layer, int tokens, int top_k, const Tuning& tuning) {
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
  return {.kernel = "sm90_wgmma",
          .reason = tuning.chooses() ? kTuned : reason,
          .precision = Precision::a8,
          .chunk_tokens = static_cast<int>(core::ceil_div<std::int64_t>(tokens, chunks)),
          .variant = static_cast<int>(Pipeline::wgmma),
          .tuning = tuning};
}

std::size_t workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  const std::size_t decode_bytes =
      decode::workspace_bytes(layer, std::min(tokens, decode::kMaxSlots / top_k), top_k);
  if (sm90::obstacle(layer) != nullptr || layer.precision == Precision::a16) return decode_bytes;
  const int chunk = std::min(tokens, sm90::max_chunk_tokens(layer, top_k));
  return std::max(decode_bytes, sm90::workspace_bytes(layer, chunk, top_k));
}

}  // namespace octomoe::cuda
