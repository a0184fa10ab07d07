// The oracle that judges every back end: scalar, FP64, and with no activation quantised.
#pragma once

#include "core/batch.h"
#include "core/layer.h"
#include "octomoe/tensor.h"

namespace octomoe::oracle {

/// `batch.out` is FP64.
void run(const core::Layer& layer, const core::Batch& batch, const Context& context);

}  // namespace octomoe::oracle
