// Copying the runs of scale_runs.h into their rooms, and reading them there.
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/formats/scale_runs.h"
#include "cuda/ptx/cp_async.cuh"

namespace octomoe::cuda {

/// Runs::column for the first of a step of 128 columns, with constants if F fixes its scales.
template <class F>
__device__ __forceinline__ unsigned step_column(const Runs& runs, unsigned step) {
  if (core::FixesScales<F>) return step * 4 * core::size_bytes(Codec<F>::scale_type({}));
  return (step * 128 >> runs.col_shift) * runs.size;
}

/// How far into a row the words start that a stage from `step` on has.
template <class F>
__device__ __forceinline__ unsigned run_start(const Runs& runs, unsigned step) {
  return step_column<F>(runs, step) & -kRunWordBytes;
}

/// Starts copying the word that lies `further` on from the first of the row at offset `row`.
__device__ __forceinline__ void copy_run_word(const Runs& runs, std::uint32_t target, unsigned row,
                                              unsigned further) {
  const unsigned word = (row & -kRunWordBytes) + further;
  const int left = min(row + runs.row_bytes, runs.end) - word;
  const unsigned source = left > 0 ? word : 0;
  if (source + kRunWordBytes <= runs.end)
    return cp_async_8(target, runs.data + source, min(max(left, 0), int{kRunWordBytes}));
  // The tensor ends within this word, all of which compute-sanitizer takes cp.async to read.
#pragma unroll 1
  for (int i = 0; i < int{kRunWordBytes}; ++i) {
    *static_cast<std::uint8_t*>(__cvta_shared_to_generic(target + i)) =
        i < left ? runs.data[word + i] : 0;
  }
  __threadfence_block();  // The stage's commit orders only cp.async.
}

/// Fetches the scale and any zero point of a row's 32 columns `index` of the stage from `step` on,
/// and stores them in its rooms.
template <class F, bool kZeros>
__device__ __forceinline__ void gather_scale(const core::Matrix& matrix, const MatrixRuns& runs,
                                             int expert, int row, int step, int index,
                                             std::uint8_t* scale_room, std::uint8_t* zero_room) {
  const int at = min(row, matrix.rows - 1);
  const int col = min(step * 128 + index * 32, matrix.cols - 1);
  const unsigned size = runs.scales.size;
  const DType type = Codec<F>::scale_type(matrix.scales.dtype);
  const std::uint32_t bits =
      core::load_scale_bits(matrix.scales.data, type, matrix.scales.index(expert, at, col));
  if (kZeros)
    zero_room[step % 2 * 4 + index] = matrix.zero_byte(expert, at, col) >> matrix.zero_shift(at);
  std::uint8_t* target = scale_room + step * 4 * size % kRunWordBytes + index * size;
  visit_scale_type(type, [&]<class Type>(Type) { *reinterpret_cast<Type::Bits*>(target) = bits; });
}

/// Where a lane finds the scales and zero points of its `kRows` weight rows.
template <class F, bool kZeros, int kRows>
class RunReader {
 public:
  /// `either` stands for all the matrices that the rows are from.
  __device__ __forceinline__ RunReader(const core::Matrix& either, const MatrixRuns& runs)
      : matrix_(&either), runs_(&runs) {}

  /// The lane's row `own` is `row` of a matrix with those runs, and has the rooms at those offsets.
  __device__ __forceinline__ void place(int own, const MatrixRuns& runs, unsigned expert,
                                        unsigned row, unsigned scale_room, unsigned zero_room) {
    const auto find = [&](const Runs& of) {
      return of.offset(expert, row) % kRunWordBytes + of.column(32 * lane_in_quad());
    };
    scales_[own] = scale_room + find(runs.scales);
    if (!kZeros) return;
    zeros_[own] = zero_room + find(runs.zeros);
    zero_shifts_ = (zero_shifts_ & ~(4U << 8 * own)) | runs.zeros.shift(row) << 8 * own;
  }

  /// Reads one step, or both of a stage, as [step][row]. The stage starts with step `first`, and
  /// has `skipped` before these. Converter::widen gets each scale's bits.
  template <class Converter, int kCount>
  __device__ __forceinline__ void read(const std::uint8_t* stage, unsigned first, unsigned skipped,
                                       std::uint32_t (&scales)[kCount]) const {
    const Runs& runs = runs_->scales;
    const auto find = [&](int i) {
      // Two steps of a format that fixes its scales are whole words.
      if (core::FixesScales<F> && kCount == 2 * kRows)
        return stage + step_column<F>(runs, i / kRows);
      return stage +
             (step_column<F>(runs, first + skipped + i / kRows) - run_start<F>(runs, first));
    };
    visit_scale_type(Codec<F>::scale_type(matrix_->scales.dtype), [&]<class Type>(Type) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto* bits = reinterpret_cast<const Type::Bits*>(find(i) + scales_[i % kRows]);
        scales[i] = Converter::widen(*bits, Type::kValue);
      }
    });
  }

  /// The zero point of row `own` in one such step.
  __device__ __forceinline__ unsigned zero(const std::uint8_t* stage, unsigned first,
                                           unsigned skipped, int own) const {
    if (!kZeros) return F::kZero;
    const unsigned further =
        step_column<F>(runs_->zeros, first + skipped) - run_start<F>(runs_->zeros, first);
    return stage[further + zeros_[own]] >> (zero_shifts_ >> own * 8 & 4) & matrix_->zero_mask();
  }

 private:
  const core::Matrix* matrix_;
  const MatrixRuns* runs_;
  unsigned scales_[kRows] = {};
  unsigned zeros_[kRows] = {};
  unsigned zero_shifts_ = 0;  ///< A byte for each row.
};

}  // namespace octomoe::cuda
