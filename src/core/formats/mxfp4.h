// MXFP4: E2M1 codes, with an E8M0 scale for each 32 columns of a row.
#pragma once

#include "core/formats/e2m1.h"

namespace octomoe::core {

struct Mxfp4 : E2m1 {
  static constexpr Format kFormat = Format::mxfp4;
  static constexpr int kBlockCols = 32;
  static constexpr DType kScaleType = DType::e8m0;
  static constexpr bool kGlobalScale = false;
  static constexpr bool kTakesA8 = true;
};

}  // namespace octomoe::core
