#include "cuda/sm90/stage_layout.h"

namespace octomoe::cuda::sm90 {
namespace {

StageLayout lay_out_stage(const LayerRuns& runs, Arithmetic arithmetic, int stage_bytes,
                          int steps) {
  StageLayout layout{};
  for (const MatrixRuns& own : runs) {
    layout.scales.bytes = std::max(layout.scales.bytes, room_bytes(own.scales, steps * kStepCols));
    layout.zeros.bytes = std::max(layout.zeros.bytes, room_bytes(own.zeros, steps * kStepCols));
  }
  layout.scales.start = stage_bytes - kTileOutputs * layout.scales.bytes;
  layout.zeros.start = layout.scales.start - kTileOutputs * layout.zeros.bytes;
  const int spare =
      static_cast<int>(layout.zeros.start) - steps * kTileOutputs * arithmetic.weight_bytes();
  const int rows = std::clamp(spare / (steps * kStepCols * (arithmetic.a8() ? 1 : 2)), 0,
                              steps == 2 ? max_doubled_rows(arithmetic) : kTileRows);
  const int multiple = rows > kMaxNarrowRows ? box_rows(arithmetic) : 16;
  layout.rows = rows / multiple * multiple;
  return layout;
}

}  // namespace

RunCopy plan_copy(const Runs& runs, Rooms rooms, int steps) {
  const auto address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(runs.data));
  const bool wide = rooms.bytes == 16 && runs.column(steps * kStepCols) == 16 &&
                    (address | runs.leads()) % 16 == 0;
  const unsigned stride = (8 * runs.row_step >> runs.row_shift) * runs.row_stride;
  // Rows that are eight apart are aligned alike, unless two share their bytes.
  return {.rooms = rooms,
          .stride = stride,
          .lane_shift = wide ? 0 : rooms.bytes / 16,
          .wide = wide,
          .whole_cols = stride % kRunWordBytes == 0 ? runs.cols : 0,
          .whole_offset = static_cast<int>(runs.end - kHalfOutputs / 8 * stride - runs.row_bytes -
                                           kMaxRoomBytes)};
}

RingLayout lay_out_ring(const LayerRuns& runs, Arithmetic arithmetic, std::int64_t expert_rows,
                        bool alike) {
  if (!arithmetic.four_bit())
    return {kStages, ring_bytes(arithmetic) / kStages, {kTileRows, {}, {}}, {}};
  const auto with = [&](int stages) {
    const int bytes = ring_bytes(arithmetic) / stages / 1024 * 1024;
    return RingLayout{
        stages, bytes, arithmetic.a8() ? StageLayout{} : lay_out_stage(runs, arithmetic, bytes, 1),
        alike && !arithmetic.a8() ? StageLayout{} : lay_out_stage(runs, arithmetic, bytes, 2)};
  };
  const RingLayout deep = with(kStages);
  const RingLayout large = with(kStages - 1);
  // Rows vary between experts, so the mean has to be well under what fits.
  const bool fits_deep = expert_rows * 5 <= std::int64_t{deep.doubled.rows} * 4;
  if (arithmetic.a8()) return fits_deep && !alike ? deep : large;
  return fits_deep || expert_rows > large.doubled.rows ? deep : large;
}

}  // namespace octomoe::cuda::sm90
