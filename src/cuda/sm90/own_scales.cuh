// The scales and zero points of the four weight rows that a lane decodes, two in each set. They
// have no room in a stage, so the lane reads them itself, a step ahead.
#pragma once

#include "cuda/codes.cuh"
#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

inline constexpr int kOwnRows = 4;

/// Gate and up lay out their scales alike, so only where they start differs between the sets.
template <class F, bool kZeros>
class OwnScales {
 public:
  /// `col` is the lane's first column, and tile_row(i) its ith row within the tile.
  template <class TileRow>
  __device__ __forceinline__ OwnScales(const Start& start, int col, TileRow tile_row)
      : first_(half_operand(start.params, start.phase, 0).matrix),
        second_(half_operand(start.params, start.phase, 1).matrix),
        col_(col) {
    const int first_output = start.item.first_output + start.output_tile * kTileOutputs;
    const int skipped = is_paired(start.params, start.phase) ? kHalfOutputs : 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = min(first_output + tile_row(i) - i / 2 * skipped, first_.rows - 1);
      scale_index_[i] = matrix(i).scales.row_index(start.item.expert, row);
      if (!kZeros) continue;
      zero_index_[i] = matrix(i).zero_index(start.item.expert, row, 0);
      zero_shifts_ |= matrix(i).zero_shift(row) << 8 * i;
    }
    if (F::kScaled) fetch();
  }

  /// Gives those of this step, and starts reading those `cols` further on.
  __device__ __forceinline__ void take(Scaler<F> (&scalers)[kOwnRows],
                                       std::uint32_t (&offsets)[kOwnRows], int cols) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (F::kScaled) scalers[i] = Scaler<F>(scale_from_word(scale_bits_[i], scale_type()));
      offsets[i] = zero_offset<F>(
          kZeros ? zero_bytes_[i] >> (zero_shifts_ >> 8 * i & 4) & first_.zero_mask() : F::kZero);
    }
    col_ += cols;
    if (F::kScaled) fetch();
  }

 private:
  __device__ __forceinline__ const core::Matrix& matrix(int i) const {
    return i < 2 ? first_ : second_;
  }

  __device__ __forceinline__ DType scale_type() const {
    return F::kFormat == Format::mxfp4 ? DType::e8m0 : first_.scales.dtype;
  }

  __device__ __forceinline__ void fetch() {
    const unsigned block = first_.scales.col_block(min(col_, first_.cols - 1));
    const unsigned offset = block * static_cast<unsigned>(first_.scales.col_stride);
    const auto load_as = [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        scale_bits_[i] = static_cast<const Bits*>(matrix(i).scales.data)[scale_index_[i] + offset];
      }
    };
    if (scale_type() == DType::fp32) {
      load_as(std::uint32_t{});
    } else if (scale_type() == DType::e8m0) {
      load_as(std::uint8_t{});
    } else {
      load_as(std::uint16_t{});
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const unsigned index =
          zero_index_[i] + block * static_cast<unsigned>(first_.zeros.col_stride);
      if (kZeros) zero_bytes_[i] = matrix(i).zeros.data[index];
    }
  }

  const core::Matrix& first_;
  const core::Matrix& second_;
  int col_;
  unsigned scale_index_[kOwnRows];
  std::uint32_t scale_bits_[kOwnRows];
  unsigned zero_index_[kOwnRows] = {};
  unsigned zero_bytes_[kOwnRows];
  unsigned zero_shifts_ = 0;  ///< A byte for each row.
};

}  // namespace octomoe::cuda::sm90
