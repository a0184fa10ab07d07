// NVFP4: E2M1 codes, with an E4M3 scale for each 16 columns of a row and an FP32 one for a matrix.
//
// A code times its block's scale has at most six significant bits, so it is exact in BF16. The
// global scale would round it, and so multiplies the FP32 sums, before their bias.
#pragma once

#include "core/formats/e2m1.h"

namespace octomoe::core {

struct Nvfp4 : E2m1 {
  static constexpr Format kFormat = Format::nvfp4;
  static constexpr int kBlockCols = 16;
  static constexpr DType kScaleType = DType::fp8;
  static constexpr bool kGlobalScale = true;
  static constexpr bool kTakesA8 = false;  ///< An 8-bit product sums 32 columns, so two blocks.
};

}  // namespace octomoe::core
