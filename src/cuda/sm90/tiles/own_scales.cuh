// The scales and zero points of the four weight rows that a lane expands, two in each set. Where
// they have no room in a stage, the lane reads them itself, a stage ahead.
#pragma once

#include "cuda/formats/expander.cuh"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

inline constexpr int kOwnRows = 4;

/// If the compiler knew that a value is narrow, it would wait for it, to pack it with another.
template <class Bits>
__device__ __forceinline__ std::uint32_t load_word(const Bits* source) {
  std::uint32_t word;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(word) : "l"(source), "n"(8 * sizeof(Bits)));
  return word;
}

/// Calls visit with an unsigned integer as wide as such a scale.
template <class Visit>
__device__ __forceinline__ void with_scale_bits(DType type, Visit visit) {
  if (type == DType::fp32) {
    visit(std::uint32_t{});
  } else if (type == DType::e8m0) {
    visit(std::uint8_t{});
  } else {
    visit(std::uint16_t{});
  }
}

/// A stage is `kSteps` steps. Gate and up lay out their scales alike, so only where they start
/// differs between the sets.
template <class F, bool kZeros, int kSteps>
class OwnScales {
  static constexpr int kCols = Arithmetic{F::kFormat, false}.step_cols();
  static constexpr int kCount = kSteps * kOwnRows;

 public:
  /// tile_row(i) is the lane's ith row within the tile.
  template <class TileRow>
  __device__ __forceinline__ OwnScales(const Start& start, TileRow tile_row)
      : first_(&half_operand(start.params, start.phase, 0).matrix),
        second_(&half_operand(start.params, start.phase, 1).matrix),
        col_(lane_in_quad() * (kCols / 4)) {
    const int first_output = start.item.first_output + start.output_tile * kTileOutputs;
    const int skipped = is_gated(start.params, start.phase) ? kHalfOutputs : 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = min(first_output + tile_row(i) - i / 2 * skipped, first_->rows - 1);
      scale_index_[i] = matrix(i).scales.row_index(start.item.expert, row);
      if (!kZeros) continue;
      zero_index_[i] = matrix(i).zero_index(start.item.expert, row, 0);
      zero_shifts_ |= matrix(i).zero_shift(row) << 8 * i;
    }
    fetch();
  }

  /// Gives those of this stage, and starts reading the next's. `rescale` is as in Lifts.
  template <class Rescale>
  __device__ __forceinline__ void take(const Stage&,
                                       Expander<F, kZeros> (&expanders)[kSteps][kOwnRows],
                                       Rescale rescale) {
    lifts_.convert(scale_bits_, scale_type(), rescale);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const unsigned shift = zero_shifts_ >> i % kOwnRows * 8 & 4;
      expanders[i / kOwnRows][i % kOwnRows] = {
          scale_bits_[i], kZeros ? zero_bytes_[i] >> shift & first_->zero_mask() : F::kZero};
    }
    col_ += kSteps * kCols;
    fetch();
  }

  /// What row i's sums still lack.
  __device__ __forceinline__ float rest(int i) const { return lifts_.rest(i); }

 private:
  __device__ __forceinline__ const core::Matrix& matrix(int i) const {
    return i % kOwnRows < 2 ? *first_ : *second_;
  }

  __device__ __forceinline__ DType scale_type() const {
    return scale_type_of<F>(first_->scales.dtype);
  }

  __device__ __forceinline__ void fetch() {
    unsigned blocks[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      blocks[step] = first_->scales.col_block(min(col_ + step * kCols, first_->cols - 1));
    }
    const auto index = [&](const unsigned (&rows)[kOwnRows], unsigned col_stride, int i) {
      return rows[i % kOwnRows] + blocks[i / kOwnRows] * col_stride;
    };
    with_scale_bits(scale_type(), [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scale_bits_[i] = load_word(static_cast<const Bits*>(matrix(i).scales.data) +
                                   index(scale_index_, first_->scales.col_stride, i));
      }
    });
#pragma unroll
    for (int i = 0; kZeros && i < kCount; ++i) {
      zero_bytes_[i] =
          load_word(matrix(i).zeros.data + index(zero_index_, first_->zeros.col_stride, i));
    }
  }

  const core::Matrix* first_;
  const core::Matrix* second_;
  int col_;
  Lifts<F, kOwnRows> lifts_;
  unsigned scale_index_[kOwnRows];
  std::uint32_t scale_bits_[kCount];
  unsigned zero_index_[kOwnRows] = {};
  unsigned zero_bytes_[kCount] = {};
  unsigned zero_shifts_ = 0;  ///< A byte for each row.
};

}  // namespace octomoe::cuda::sm90
