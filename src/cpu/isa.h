// The kernels of one instruction set, and choosing among them at run time.
// Kernels take pointers and sizes, and leave memory and threads to the caller.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layer.h"

namespace octomoe::cpu {

inline constexpr int kMaxTileRows = 64;
inline constexpr int kMaxTileInputs = 96;

/// Input rows are followed by this many zeros, so that a vector may be read at any column.
inline constexpr int kInputPadding = 16;

using TileSums = float[kMaxTileInputs][kMaxTileRows];

/// sums[i][r] = the dot product of inputs[i] with row `first_row` + r of one expert's matrix.
struct Tile {
  const core::Matrix* matrix;
  int expert;
  int first_row;
  int rows;
  const float* const* inputs;
  int input_count;
  const std::uint8_t* upcoming;  ///< The first row of the thread's next tile, to prefetch.
  bool batch_invariant;          ///< Whether a sum's bits must not depend on the number of inputs.
};

struct Kernels {
  const char* isa;
  const char* name;  ///< What `explain` reports.
  void (*multiply)(const Tile& tile, TileSums& sums);
  /// Reads the bytes, a multiple of 16, and returns something that depends on all of them.
  std::uint32_t (*read)(const std::byte* data, std::size_t bytes);
  /// Spins on independent multiply-adds, and returns how many operations that was.
  double (*spin)();
};

extern const Kernels kPortable;
extern const Kernels kAvx2;
extern const Kernels kAvx512;

/// The best that this CPU has, capped by OCTOMOE_CPU_ISA.
const Kernels& best_kernels();

}  // namespace octomoe::cpu
