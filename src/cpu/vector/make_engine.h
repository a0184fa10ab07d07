// An Engine from a Math of panels.h.
#pragma once

#include "cpu/engine.h"
#include "cpu/vector/panels.h"
#include "cpu/vector/probes.h"
#include "cpu/vector/rows.h"

namespace octomoe::cpu {

template <class Math>
constexpr Engine make_engine(const char* name, int most_dotted, double (*spin)()) noexcept {
  return {.name = name,
          .block_words = Math::words(core::kActivationBlock),
          .most_dotted = most_dotted,
          .most_streamed = [](const core::Matrix& /*matrix*/, bool /*keep_fp32*/) { return 0; },
          .enter = [] {},
          .leave = [] {},
          .stage = RowSteps<Math>::stage,
          .multiply = Panels<Math>::multiply,
          .activate = RowSteps<Math>::activate,
          .weigh = RowSteps<Math>::weigh,
          .store = RowSteps<Math>::store,
          .spin = spin};
}

}  // namespace octomoe::cpu
