// The engines of each instruction set, and choosing among them at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layer.h"
#include "cpu/engine.h"

namespace octomoe::cpu {

extern const Engine kPortable;
extern const Engine kAvx2;
extern const Engine kAvx512;
extern const Engine kAvx512Bf16;
extern const Engine kAmxBf16;
extern const Engine kAmxInt8;

/// Reads the bytes, a multiple of 16, and returns something that depends on all of them.
using Read = std::uint32_t(const std::byte* data, std::size_t bytes);
Read read_portable;
Read read_avx2;
Read read_avx512;

struct Level {
  const char* name;  ///< In OCTOMOE_CPU_ISA.
  Read* read = nullptr;
  const Engine* fp32 = nullptr;  ///< Null when this CPU lacks the level.
  const Engine* fastest = nullptr;
  const Engine* int8 = nullptr;  ///< For INT8 weights and activations, if there is one.

  [[nodiscard]] bool has_tiles() const { return int8 != nullptr; }
  [[nodiscard]] const Engine& engine_for(Format format, Precision precision) const;
  [[nodiscard]] const Engine& engine_for(const core::Layer& layer, bool few_rows) const;
};

/// The best that this CPU has, capped by OCTOMOE_CPU_ISA.
const Level& best_level();

}  // namespace octomoe::cpu
