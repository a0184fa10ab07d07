// How a stage's scales and zero points pass through shared memory.
//
// A row has one for each step, which multiplies the step's sum. Or it has one for each lane's
// columns, which must then multiply the weights.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "cuda/copy.cuh"
#include "cuda/decode/stage.cuh"

namespace octomoe::cuda::decode {

/// A value narrower than a copy comes with the rest of its word.
struct alignas(8) Staged {
  std::uint32_t word;
  std::uint32_t shift;  ///< The bits before it. A zero point's mask is in the next byte.

  __device__ __forceinline__ std::uint32_t bits() const { return word >> shift; }
  __device__ __forceinline__ unsigned zero() const { return word >> shift % 32 & shift >> 8; }

  /// Starts copying the value at `address`. Unless `whole`, its word may reach past the tensor.
  __device__ __forceinline__ void fetch(std::uintptr_t address, unsigned bytes, bool whole,
                                        unsigned more_shift = 0) {
    if (whole) {
      copy_4(shared_address(this), reinterpret_cast<const void*>(address & ~std::uintptr_t{3}));
      shift = 8 * (address % 4) + more_shift;
    } else {
      const auto* source = reinterpret_cast<const std::uint8_t*>(address);
      *this = {source[0] | unsigned{source[bytes - 1]} << 8, more_shift};
    }
  }
};

/// They lie as [set][step][row], or as [set][step][row][lane of the quad]. Any zero
/// points follow in the same way.
template <class F, bool kZeros, bool kPerLane>
class ScaleLoader {
  static constexpr int kPasses = kPerLane ? 4 : 1;  ///< Each is two rows further on.

 public:
  static constexpr int kCount = F::kScaled ? kPasses * kWarp : 0;

  __device__ __forceinline__ ScaleLoader(const core::Matrix& matrix, int experts)
      : matrix_(matrix),
        scales_(matrix.scales),
        bytes_(kept(core::size_bytes(scales_.dtype))),
        last_whole_word_(
            static_cast<int>(scales_.index(experts - 1, matrix.rows - 1, matrix.cols - 1)) -
            3 / static_cast<int>(bytes_)),
        last_whole_zero_(
            static_cast<int>(matrix.zero_index(experts - 1, matrix.rows - 1, matrix.cols - 1)) -
            3) {}

  __device__ __forceinline__ void start(unsigned lane, unsigned expert, unsigned first_row) {
    const unsigned row = first_row + (kPerLane ? lane / 8 % 2 : lane % kSetRows);
    job_scales_ = static_cast<unsigned>(scales_.row_index(expert, row));
    if (!kZeros) return;
    job_zeros_ = static_cast<unsigned>(matrix_.zero_index(expert, row, 0));
    zero_shift_ = matrix_.zero_shift(row) | matrix_.zero_mask() << 8;
  }

  __device__ __forceinline__ void fetch(unsigned lane, unsigned col, int cols, Stage stage) const {
    col += kPerLane ? lane % 8 * (kStepCols / 4) : lane / kSetRows % 2 * kStepCols;
    const unsigned block = scales_.col_block(min(col, cols - 1));
    Staged* staged =
        reinterpret_cast<Staged*>(stage.scales) +
        (kPerLane ? lane / 16 * 64 + lane / 4 % 2 * 32 + lane / 8 % 2 * 4 + lane % 4 : lane);
    // Unless each row has its own scales, a set has the same.
    const int own_rows = F::kBits == 4 || scales_.block_rows == 1 ? scales_.row_step : 0;
    const auto fetch_all = [&](const void* data, unsigned index, unsigned pass_stride,
                               unsigned bytes, int last_whole, unsigned shift) {
#pragma unroll(kZeros ? 1 : kPasses)
      for (int pass = 0; pass < kPasses; ++pass, index += pass_stride) {
        staged[8 * pass].fetch(
            reinterpret_cast<std::uintptr_t>(data) + std::uint64_t{index} * bytes, bytes,
            static_cast<int>(index) <= last_whole, shift);
      }
    };
    fetch_all(scales_.data, job_scales_ + block * static_cast<unsigned>(scales_.col_stride),
              2 * own_rows * scales_.row_stride, bytes_, last_whole_word_, 0);
    if (!kZeros) return;
    const core::Zeros& zeros = matrix_.zeros;
    staged += kCount;
    fetch_all(zeros.data, job_zeros_ + block * static_cast<unsigned>(zeros.col_stride),
              (zeros.packed ? 1 : 2) * own_rows * zeros.row_stride, 1, last_whole_zero_,
              zero_shift_);
  }

 private:
  const core::Matrix& matrix_;
  core::Scales scales_;
  unsigned bytes_;
  int last_whole_word_;
  int last_whole_zero_;
  unsigned job_scales_ = 0;
  unsigned job_zeros_ = 0;
  unsigned zero_shift_ = 0;
};

}  // namespace octomoe::cuda::decode
