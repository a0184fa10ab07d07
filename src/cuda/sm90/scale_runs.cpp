#include "cuda/sm90/scale_runs.h"

#include <optional>

namespace octomoe::cuda::sm90 {
namespace {

constexpr int kStageCols = 2 * kStepCols;

/// The addresses from a matrix's first scale to after its last.
struct Extent {
  std::intptr_t begin;
  std::intptr_t end;

  Extent(const core::Matrix& matrix, int experts)
      : begin(reinterpret_cast<std::intptr_t>(matrix.scales.data)),
        end(begin + (matrix.scales.index(experts - 1, matrix.rows - 1, matrix.cols - 1) + 1) *
                        core::size_bytes(matrix.scales.dtype)) {}
};

/// Whole words are copied, so the rest of the last must be the scales of `neighbour`.
std::optional<ScaleRuns> runs_of(const core::Matrix& matrix, const core::Matrix& neighbour,
                                 int experts) {
  const core::Scales& scales = matrix.scales;
  const int size = core::size_bytes(scales.dtype);
  const int blocks = scales.col_block(matrix.cols - 1) + 1;
  const int stage_bytes = blocks == 1 ? 0 : kStageCols / scales.block_cols * size;
  const bool in_words =
      blocks == 1 || (kStageCols % scales.block_cols == 0 && stage_bytes % 4 == 0 &&
                      scales.first_col == 0 && scales.col_stride == 1);
  const Extent own(matrix, experts);
  const Extent other(neighbour, experts);
  const bool ends_well =
      own.end % 4 == 0 || (other.begin <= own.end && own.end / 4 < other.end / 4);
  const std::int64_t lead = own.begin % 4;
  const std::int64_t end = lead + own.end - own.begin;
  const std::int64_t row_stride = scales.row_stride * scales.row_step * size;
  if (matrix.zeros.data != nullptr || !in_words || !ends_well ||
      (end + kTileOutputs * row_stride) >> 31 != 0) {
    return std::nullopt;
  }
  return ScaleRuns{.data = static_cast<const std::uint8_t*>(scales.data) - lead,
                   .first = static_cast<unsigned>(lead + scales.row_index(0, 0) * size),
                   .end = static_cast<unsigned>(end),
                   .expert_stride = static_cast<unsigned>(scales.expert_stride * size),
                   .row_stride = static_cast<unsigned>(row_stride),
                   .size = static_cast<unsigned>(size),
                   .row_bytes = static_cast<unsigned>(blocks * size),
                   .stage_bytes = static_cast<unsigned>(stage_bytes)};
}

}  // namespace

bool find_scale_runs(std::array<Operand, 3>& operands, int experts) {
  constexpr std::array<int, 3> kNeighbours = {1, 0, 2};
  for (int index = 0; index < 3; ++index) {
    const std::optional runs =
        runs_of(operands[index].matrix, operands[kNeighbours[index]].matrix, experts);
    if (!runs) return false;
    operands[index].scale_runs = *runs;
  }
  return true;
}

}  // namespace octomoe::cuda::sm90
