// The sizes of the GEMM kernel's tiles, stages and items, which the planner needs too.
#pragma once

#include <cstdint>

#include "cuda/sorted/params.h"

namespace octomoe::cuda::sm90 {

using namespace sorted;

inline constexpr int kSharedBytes = 227 << 10;

inline constexpr int kMaxNarrowRows = 64;  ///< With more, consecutive rows come by TMA.

inline constexpr int kStages = 4;  ///< At most.

/// Of all the stages together.
OCTOMOE_INLINE constexpr int ring_bytes(Arithmetic arithmetic) {
  return (arithmetic.four_bit() ? 208 : 192) << 10;
}

/// With four-bit weights, a stage of up to so many rows can have two steps. Asking for half a line
/// of each weight row at a time is slower.
OCTOMOE_INLINE constexpr int max_doubled_rows(Arithmetic arithmetic) {
  return !arithmetic.four_bit() ? 0 : arithmetic.a8() ? kTileRows : 64;
}

/// Up to this height, a tile of four-bit weights needs such stages.
OCTOMOE_INLINE constexpr int max_always_doubled_rows(Arithmetic arithmetic) {
  return !arithmetic.four_bit() ? 0 : arithmetic.a8() ? kTileRows : 32;
}

/// Those of one TMA box of activations.
OCTOMOE_INLINE constexpr int box_rows(Arithmetic arithmetic) {
  return arithmetic.four_bit() ? 32 : 64;
}

/// With 8-bit weights and activations, block scales must be constant over this many weight rows.
inline constexpr int kScaleRows = 64;

/// For those, the most steps in one work item, all of whose weight scales sit in shared memory.
inline constexpr int kMaxItemSteps = 256;

/// Short tiles share an item until it has this many steps, so that scheduling the next one hides
/// behind it. With channel scales or biases, an item has room for only so many tiles.
inline constexpr int kMinItemSteps = 8;
OCTOMOE_INLINE constexpr int max_term_tiles(bool four_bit) { return four_bit ? 2 : 3; }

inline constexpr int kMaxCombineSlots = 512;  ///< In one item.
inline constexpr int kStagePieces = 64;       ///< See combine_item.cuh.
inline constexpr int kPieceBytes = kTileOutputs * sizeof(std::uint16_t);

inline bool has_channel_scales(const core::Matrix& matrix) {
  return matrix.scales.block_cols == core::kWholeAxis &&
         !matrix.scales.constant_over_rows(kScaleRows);
}

/// Whether it may have, in any arithmetic.
inline bool has_output_terms(const core::Matrix& matrix) {
  return has_channel_scales(matrix) || matrix.bias;
}

}  // namespace octomoe::cuda::sm90
