// The scales and zero points of the four rows of 8-bit weights that a lane expands, two in each
// set. They may lie anywhere, so the lane reads them itself, a stage ahead.
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/sm90/tiles/swapped.cuh"

namespace octomoe::cuda::sm90 {

/// If the compiler knew that a value is narrow, it would wait for it, to pack it with another.
template <class Bits>
__device__ __forceinline__ std::uint32_t load_word(const Bits* source) {
  std::uint32_t word;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(word) : "l"(source), "n"(8 * sizeof(Bits)));
  return word;
}

/// Gate and up lay out their scales alike, so only where they start differs between the sets.
template <class F, bool kZeros>
class OwnScales {
  static constexpr int kCols = 64;  ///< In a step.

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

  /// Gives those of this stage, and starts reading the next's.
  __device__ __forceinline__ void take(Expander<F, kZeros> (&expanders)[kOwnRows]) {
    ScaleConverter<F, kOwnRows>().convert(scale_bits_, first_->scales.dtype);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const unsigned shift = zero_shifts_ >> i * 8 & 4;
      expanders[i] = {scale_bits_[i],
                      kZeros ? zero_bytes_[i] >> shift & first_->zero_mask() : F::kZero};
    }
    col_ += kCols;
    fetch();
  }

 private:
  __device__ __forceinline__ const core::Matrix& matrix(int i) const {
    return i < 2 ? *first_ : *second_;
  }

  __device__ __forceinline__ void fetch() {
    const unsigned block = first_->scales.col_block(min(col_, first_->cols - 1));
    const DType type = first_->scales.dtype;
    visit_scale_type(type == DType::fp16 ? DType::bf16 : type, [&]<class Type>(Type) {
      using Bits = Type::Bits;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        scale_bits_[i] =
            load_word(static_cast<const Bits*>(matrix(i).scales.data) +
                      (scale_index_[i] + block * static_cast<unsigned>(first_->scales.col_stride)));
      }
    });
#pragma unroll
    for (int i = 0; kZeros && i < kOwnRows; ++i) {
      zero_bytes_[i] =
          load_word(matrix(i).zeros.data +
                    (zero_index_[i] + block * static_cast<unsigned>(first_->zeros.col_stride)));
    }
  }

  const core::Matrix* first_;
  const core::Matrix* second_;
  int col_;
  unsigned scale_index_[kOwnRows];
  std::uint32_t scale_bits_[kOwnRows];
  unsigned zero_index_[kOwnRows] = {};
  unsigned zero_bytes_[kOwnRows] = {};
  unsigned zero_shifts_ = 0;  ///< A byte for each row.
};

}  // namespace octomoe::cuda::sm90
