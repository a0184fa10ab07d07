#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/checks/argument.h"

namespace octomoe::cpu {
namespace {

struct Level {
  std::string_view name;
  const Kernels* kernels;  ///< Null when this CPU, or the library, lacks them.
};

std::array<Level, 4> detect_levels() {
  std::array<Level, 4> levels = {
      {{"portable", &kPortable}, {"avx2", nullptr}, {"avx512", nullptr}, {"amx", nullptr}}};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    levels[1].kernels = &kAvx2;
  }
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    levels[2].kernels = &kAvx512;
  }
#endif
  return levels;
}

}  // namespace

const Kernels& best_kernels() {
  static const std::array kLevels = detect_levels();
  std::size_t level = kLevels.size() - 1;
  const char* cap = std::getenv("OCTOMOE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): only read.
  if (cap != nullptr && *cap != '\0') {
    level = std::ranges::find(kLevels, cap, &Level::name) - kLevels.begin();
    if (level == kLevels.size()) {
      throw ValueError(core::join("OCTOMOE_CPU_ISA is \"", cap,
                                  "\", but must be portable, avx2, avx512 or amx."));
    }
  }
  while (kLevels[level].kernels == nullptr) --level;
  return *kLevels[level].kernels;
}

}  // namespace octomoe::cpu
