// The wgmma pipeline's own choices. They are pure functions of the layer and the batch's size.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "cuda/gpu.h"
#include "cuda/sorted/arithmetic.h"
#include "cuda/sorted/order.h"
#include "octomoe/tuning.h"

namespace octomoe::cuda::sm90 {

/// Tuning's choices, none of them absent.
struct Choices {
  bool pair_blocks;
  bool sort_x;
  bool keep_in_l2;
  bool combine_early;
  bool packed;  ///< It follows from the last two: see sorted/packed.cuh.
};

Choices choose(const core::Layer& layer, sorted::Arithmetic arithmetic, const Gpu& gpu,
               std::int64_t slots, const Tuning& tuning);

/// `terms` is the slots in each row of the output.
sorted::Schedule make_schedule(const core::Layer& layer, const Gpu& gpu, int slots, int terms,
                               const Choices& choices);

}  // namespace octomoe::cuda::sm90
