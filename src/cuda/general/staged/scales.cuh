// The scales and zero points of a lane's four weight rows. They come straight into registers, a
// step ahead, so they may have any strides and any blocks that cover whole words of codes.
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/general/staged/layout.cuh"

namespace octomoe::cuda::general::staged {

/// Where a row's scales and zero points start. The plan has checked that 32 bits hold both.
template <class F>
struct ScaleRow {
  unsigned scales;
  unsigned zeros;
  unsigned zero_nibble;

  __device__ __forceinline__ ScaleRow(const core::Matrix& matrix, unsigned expert, int row) {
    const core::Scales& grid = matrix.scales;
    row = min(row, matrix.rows - 1);
    // Each row of four-bit weights has its own.
    const unsigned block =
        F::kBits == 4 ? grid.first_row + row * grid.row_step : grid.row_block(row);
    const unsigned zero_block = matrix.zeros.first_block + block;
    const unsigned packed = matrix.zeros.packed ? 1 : 0;
    scales = static_cast<unsigned>(expert * grid.expert_stride + block * grid.row_stride);
    zeros = static_cast<unsigned>(expert * matrix.zeros.expert_stride +
                                  (zero_block >> packed) * matrix.zeros.row_stride);
    zero_nibble = zero_block & packed;
  }
};

template <class Step>
class LaneScales {
  using F = Step::Codes;

 public:
  using Expanders = Expander<F, Step::kZeros>[kOwnRows];

  __device__ __forceinline__ explicit LaneScales(const Params& params) : params_(params) {}

  /// Starts loading those of an item's first step.
  __device__ __forceinline__ void start(const Item& item) {
    if (!F::kScaled) return;
    converter_ = {};
    col_ = (thread() % 4) * Step::kWordCols;
    const int first = item.weight_row(params_, own_place());
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const ScaleRow<F> row(params_.halves[own / 2], item.tile.expert(),
                            first + rows_on(params_, own));
      scale_rows_[own] = row.scales;
      zero_rows_[own] = 2 * row.zeros + row.zero_nibble;
    }
    load();
  }

  /// Gives those of the item's next step, and starts loading the following ones. rescale(own,
  /// factor) must multiply that row's sums so far.
  template <class Rescale>
  __device__ __forceinline__ void take(Expanders& expanders, Rescale rescale) {
    std::uint32_t scales[kOwnRows];
    visit_scale_type(type(), [&]<class Type>(Type) {
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        if constexpr (F::kBits == 4) {
          scales[own] = Converter::widen(scales_[own], Type::kValue);
        } else {
          scales[own] = __float_as_uint(scale_from_word(scales_[own], Type::kValue));
        }
      }
    });
    if constexpr (F::kBits == 4) converter_.convert(scales, rescale);
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const unsigned zero = zeros_[own] >> zero_rows_[own] % 2 * 4 & either().zero_mask();
      expanders[own] = {scales[own], Step::kZeros ? zero : F::kZero};
    }
    col_ += Step::kCols;
    load();
  }

  /// What the sums of a finished item still lack.
  __device__ __forceinline__ float rest(int own) const { return converter_.rest(own); }

 private:
  using Converter = ScaleConverter<F, kOwnRows>;

  /// The halves take the same steps along a row.
  __device__ __forceinline__ const core::Matrix& either() const { return params_.halves[0]; }
  __device__ __forceinline__ DType type() const {
    return Codec<F>::scale_type(either().scales.dtype);
  }

  __device__ __forceinline__ void load() {
    const unsigned block = either().scales.col_block(min(col_, either().cols - 1));
    const auto load_as = [&]<class Bits>(Bits) {
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        scales_[own] =
            __ldg(static_cast<const Bits*>(params_.halves[own / 2].scales.data) +
                  (scale_rows_[own] + block * static_cast<unsigned>(either().scales.col_stride)));
      }
    };
    if (type() == DType::fp32) {
      load_as(std::uint32_t{});
    } else if (type() == DType::e8m0) {
      load_as(std::uint8_t{});
    } else {
      load_as(std::uint16_t{});
    }
#pragma unroll
    for (int own = 0; Step::kZeros && own < kOwnRows; ++own) {
      zeros_[own] =
          __ldg(params_.halves[own / 2].zeros.data +
                (zero_rows_[own] / 2 + block * static_cast<unsigned>(either().zeros.col_stride)));
    }
  }

  const Params& params_;
  Converter converter_;
  int col_ = 0;  ///< The lane's first, in the step whose scales are loading.
  unsigned scale_rows_[kOwnRows] = {};
  unsigned zero_rows_[kOwnRows] = {};  ///< In nibbles.
  std::uint32_t scales_[kOwnRows] = {};
  std::uint32_t zeros_[kOwnRows] = {};
};

}  // namespace octomoe::cuda::general::staged
