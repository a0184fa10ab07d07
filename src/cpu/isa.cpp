#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/checks/argument.h"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace octomoe::cpu {
namespace {

using Levels = std::array<Level, 5>;

Levels detect_levels() {
  Levels levels = {{{"portable", read_portable, &kPortable, &kPortable},
                    {"avx2"},
                    {"avx512f"},
                    {"avx512"},
                    {"amx"}}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("f16c")) {
    return levels;
  }
  levels[1] = {"avx2", read_avx2, &kAvx2, &kAvx2};
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return levels;
  }
  levels[2] = {"avx512f", read_avx512, &kAvx512, &kAvx512};
  levels[3] = {"avx512", read_avx512, &kAvx512, &kAvx512};
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi")) return levels;
  // Intel's BF16 dot product has half the rate of its FP32 multiply-add, and AMD's has twice.
  if (!__builtin_cpu_is("intel")) levels[3].fastest = &kAvx512Bf16;
  if (__builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8")) {
    levels[4] = {"amx", read_avx512, &kAvx512, &kAmxBf16, &kAmxInt8};
  }
#endif
  return levels;
}

/// Linux faults on a process's first use of tiles unless it has asked for them, and may refuse.
bool may_use_tiles() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool kGranted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return kGranted;
#else
  return false;
#endif
}

/// BF16 would drop some of these weights' bits.
bool needs_fp32(Format format) { return format == Format::fp32 || format == Format::fp16; }

}  // namespace

const Engine& Level::engine_for(Format format, Precision precision) const {
  if (needs_fp32(format)) return *fp32;
  return format == Format::int8 && precision == Precision::a8 && int8 != nullptr ? *int8 : *fastest;
}

const Engine& Level::engine_for(const core::Layer& layer, bool few_rows) const {
  const std::array matrices = {&layer.gate, &layer.up, &layer.down};
  const auto sums_in_integers = [](const core::Matrix* matrix) {
    return matrix->scales.constant_over_cols(core::kActivationBlock);
  };
  const auto has_fine_scales = [](const core::Matrix* matrix) {
    return !matrix->scales.constant_over_cols(least_streamed_block(*matrix));
  };
  if (std::ranges::any_of(matrices, needs_fp32, &core::Matrix::format)) return *fp32;
  // With about a row for each expert, decoding in registers is up to 2.4 times as fast as panels.
  // The BF16 kernels do that only for coarse scales, and the INT8 kernel never.
  if (few_rows) return std::ranges::any_of(matrices, has_fine_scales) ? *fp32 : *fastest;
  if (!std::ranges::all_of(matrices, sums_in_integers) || layer.h_lead() != 0) return *fastest;
  return engine_for(layer.down.format, layer.precision);
}

const Level& best_level() {
  static const Levels kLevels = detect_levels();
  std::size_t level = kLevels.size() - 1;
  const char* cap = std::getenv("OCTOMOE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): only read.
  if (cap != nullptr && *cap != '\0') {
    level = std::ranges::find(kLevels, std::string_view(cap), &Level::name) - kLevels.begin();
    if (level == kLevels.size()) {
      throw ValueError(core::join("OCTOMOE_CPU_ISA is \"", cap,
                                  "\", but must be portable, avx2, avx512f, avx512 or amx."));
    }
  }
  if (kLevels[level].has_tiles() && !may_use_tiles()) --level;
  while (kLevels[level].fp32 == nullptr) --level;
  return kLevels[level];
}

}  // namespace octomoe::cpu
