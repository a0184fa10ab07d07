#include "cuda/formats/scale_runs.h"

#include <algorithm>
#include <bit>

namespace octomoe::cuda {
namespace {

constexpr int kMostTileRows = 256;
constexpr int kMostStageCols = 256;

struct Grid {
  const void* data;
  std::int64_t expert_stride;
  std::int64_t row_stride;
  std::int64_t col_stride;
  int first_row;
  bool packed;
  unsigned size;
};

Runs gathered_runs(unsigned size) {
  Runs runs{};
  runs.size = size;
  runs.col_shift = 5;
  return runs;
}

/// Sets `runs`, and returns whether they are true and fit a room.
bool describe(const core::Matrix& matrix, int experts, const Grid& grid, Runs& runs) {
  const core::Scales& scales = matrix.scales;
  const int blocks = scales.col_block(matrix.cols - 1) + 1;
  const unsigned block_cols = blocks == 1 ? core::kWholeAxis : int{scales.block_cols};
  const int first_col = blocks == 1 ? 0 : scales.first_col;
  const auto reach = [&](std::int64_t rows) {
    const std::int64_t last_row =
        (grid.first_row + (rows - 1) * scales.row_step) / (grid.packed ? 2 : 1);
    return ((experts - 1) * grid.expert_stride + last_row * grid.row_stride + blocks) * grid.size;
  };
  // The rest of the first word lies within the same allocation.
  const unsigned lead = reinterpret_cast<std::uintptr_t>(grid.data) % kRunWordBytes;
  runs = {.data = static_cast<const std::uint8_t*>(grid.data) - lead,
          .first = lead,
          .end = static_cast<unsigned>(lead + reach(matrix.rows)),
          .expert_stride = static_cast<unsigned>(grid.expert_stride * grid.size),
          .row_stride = static_cast<unsigned>(grid.row_stride * grid.size),
          .first_row = static_cast<unsigned>(grid.first_row),
          .row_step = static_cast<unsigned>(scales.row_step),
          .row_shift = grid.packed ? 1U : 0U,
          .row_bytes = blocks * grid.size,
          .cols = static_cast<int>(blocks * block_cols) - first_col,
          .size = grid.size,
          .col_shift = static_cast<unsigned>(std::countr_zero(block_cols)),
          .first_col = static_cast<unsigned>(first_col)};
  // The loaders also work out where the rows that fill up the last tile would be.
  const bool near = reach(matrix.rows + kMostTileRows) >> 30 == 0;
  const bool same_in_each_step =
      std::has_single_bit(block_cols) && (first_col == 0 || block_cols <= 128);
  return near && same_in_each_step && (blocks == 1 || grid.col_stride == 1) &&
         room_bytes(runs, kMostStageCols) <= kMaxRoomBytes;
}

MatrixRuns gathered(const core::Matrix& matrix) {
  return {gathered_runs(core::size_bytes(matrix.scales.dtype)),
          gathered_runs(matrix.zeros.data == nullptr ? 0 : 1), true};
}

MatrixRuns find_runs(const core::Matrix& matrix, int experts) {
  if (core::facts_of(matrix.format).bits != 4) return {};
  const core::Scales& scales = matrix.scales;
  const core::Zeros& zeros = matrix.zeros;
  const unsigned size = core::size_bytes(scales.dtype);
  const Grid scale_grid{scales.data,
                        scales.expert_stride,
                        scales.row_stride,
                        scales.col_stride,
                        scales.first_row,
                        false,
                        size};
  const Grid zero_grid{zeros.data,
                       zeros.expert_stride,
                       zeros.row_stride,
                       zeros.col_stride,
                       zeros.first_block + scales.first_row,
                       zeros.packed,
                       1};
  MatrixRuns runs{};
  if (describe(matrix, experts, scale_grid, runs.scales) &&
      (zeros.data == nullptr || describe(matrix, experts, zero_grid, runs.zeros))) {
    return runs;
  }
  return gathered(matrix);
}

}  // namespace

LayerRuns find_runs(const core::Layer& layer) {
  LayerRuns runs = {find_runs(layer.gate, layer.experts()), find_runs(layer.up, layer.experts()),
                    find_runs(layer.down, layer.experts())};
  if (runs[0].gathered || runs[1].gathered) runs[0] = runs[1] = gathered(layer.gate);
  return runs;
}

unsigned room_bytes(const Runs& runs, int cols) {
  if (runs.size == 0) return 0;
  // The most that any of some multiples of `step` can lie into a word.
  const auto furthest = [](unsigned step) {
    return kRunWordBytes - (1U << std::countr_zero(step | kRunWordBytes));
  };
  const unsigned stage_step =
      runs.row_bytes == runs.size ? 0 : std::max(runs.column(cols), runs.size);
  const unsigned lead = furthest(runs.leads()) + furthest(stage_step);
  return std::bit_ceil(std::max(lead + runs.column(cols - 1) + runs.size, kRunWordBytes));
}

}  // namespace octomoe::cuda
