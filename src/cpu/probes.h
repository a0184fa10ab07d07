// The loops that measure a CPU's ceilings, for the Isa of multiply.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/multiply.h"

namespace octomoe::cpu {

template <class Isa>
std::uint32_t read_bytes(const std::byte* data, std::size_t bytes) {
  using Words = decltype(typename Isa::Vector{} == typename Isa::Vector{});
  constexpr std::size_t kLineBytes = 64;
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

template <class Isa>
double spin() {
  using Vector = Isa::Vector;
  constexpr int kChains = 12;  // More than the latency times the number of units.
  constexpr int kRounds = 1 << 21;
  volatile float opaque = 0.5F;
  const Vector factor = opaque - Vector{};
  Vector chains[kChains];
  for (Vector& chain : chains) chain = opaque - Vector{};
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& chain : chains) chain = Isa::multiply_add(chain, factor, factor);
  }
  for (const Vector& chain : chains) opaque = Isa::sum_each(chain, chain, chain, chain)[0];
  return 2.0 * Isa::kLanes * kChains * kRounds;
}

template <class Isa>
constexpr Kernels make_kernels(const char* isa, const char* name) noexcept {
  return {isa, name, Multiplier<Isa>::multiply, read_bytes<Isa>, spin<Isa>};
}

}  // namespace octomoe::cpu
