// The loops that measure a CPU's ceilings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/engine.h"

namespace octomoe::cpu {

template <class Isa>
std::uint32_t read_bytes(const std::byte* data, std::size_t bytes) {
  using Words = Isa::Words;
  constexpr std::size_t kLeadBytes = 4096;
  Words seen = {};
  std::size_t at = 0;
  for (; at + kLineBytes <= bytes; at += kLineBytes) {
    if (at + kLeadBytes < bytes) __builtin_prefetch(data + at + kLeadBytes, 0, 2);
    for (std::size_t part = 0; part < kLineBytes; part += sizeof(Words)) {
      Words words;
      std::memcpy(&words, data + at + part, sizeof(words));
      seen ^= words;
    }
  }
  std::uint32_t result = 0;
  for (; at < bytes; ++at) result ^= static_cast<std::uint32_t>(data[at]);
  for (int lane = 0; lane < Isa::kLanes; ++lane) result ^= seen[lane];
  return result;
}

template <class Math>
double spin() {
  using Isa = Math::Isa;
  using Vector = Isa::Vector;
  constexpr int kChains = Isa::kLanes == 16 ? 24 : 12;  // More than the latency times the units.
  constexpr int kRounds = 1 << 21;
  volatile float opaque = 0.5F;
  const Vector factor = opaque - Vector{};
  Vector chains[kChains];
  for (Vector& chain : chains) chain = opaque - Vector{};
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = Math::dot(factor, factor, chain);
  }
  for (const Vector& chain : chains) opaque = Isa::sum_each(chain, chain, chain, chain)[0];
  return 2.0 * Math::kStepCols * kChains * kRounds;
}

}  // namespace octomoe::cpu
