// How the scales and zero points of 8-bit weights pass through shared memory.
//
// A row has one for each step, which multiplies the step's sum. Or it has one for each lane's
// columns, which must then multiply the weights.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "cuda/formats/codec.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/stream/stage.cuh"

namespace octomoe::cuda::stream {

/// Eight lanes of the loader bring each set's values for each step, in `kPasses` passes. One
/// narrower than a copy comes with the rest of its word. Unrolling the passes takes registers.
template <int kPasses, bool kUnrolled>
struct alignas(128) Staged {
  std::uint32_t words[4][kPasses == 1 ? 8 : kWarp + 8];  ///< The padding spreads the banks.
  std::uint8_t shifts[4][8][4];                          ///< The bits before each pass's value.

  /// The bits above the value's own are anything.
  __device__ __forceinline__ std::uint32_t bits(int set_and_step, int index) const {
    const std::uint32_t word = words[set_and_step][index];
    return __funnelshift_r(word, word, shifts[set_and_step][index % 8][index / 8]);
  }

  /// Starts copying values `stride` apart, from `index` on. The word of any after `last_whole` may
  /// reach past the tensor.
  __device__ __forceinline__ void fetch(unsigned lane, const void* data, unsigned bytes,
                                        unsigned index, unsigned stride, int last_whole,
                                        unsigned shift) {
    const auto address = [&](int pass) {
      return reinterpret_cast<std::uintptr_t>(data) + std::uint64_t{index + pass * stride} * bytes;
    };
    auto& own_shifts = reinterpret_cast<std::uint32_t&>(shifts[lane / 8][lane % 8]);
    std::uint32_t* own_words = &words[lane / 8][lane % 8];
    if (static_cast<int>(index + (kPasses - 1) * stride) <= last_whole) [[likely]] {
      own_shifts = (address(0) % 4 * 8 + shift) * 0x01010101U +
                   (kPasses == 1 ? 0 : stride * bytes % 4 * 0x18100800U);
#pragma unroll(kUnrolled ? kPasses : 1)
      for (int pass = 0; pass < kPasses; ++pass) {
        cp_async_4(shared_address(own_words + 8 * pass),
                   reinterpret_cast<const void*>(address(pass) & ~std::uintptr_t{3}));
      }
      return;
    }
    own_shifts = shift * 0x01010101U;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto* source = reinterpret_cast<const std::uint8_t*>(address(pass));
      own_words[8 * pass] = source[0] | unsigned{source[bytes - 1]} << 8;
    }
  }
};

/// A set's values for a step lie as [row], or as [row][lane of the quad]. Any zero points follow in
/// the same way.
template <class F, bool kZeros, bool kPerLane>
class ScaleLoader {
 public:
  using Values = Staged<kPerLane ? 4 : 1, !kZeros>;
  static constexpr int kBytes = F::kScaled ? (kZeros ? 2 : 1) * sizeof(Values) : 0;

  __device__ __forceinline__ ScaleLoader(const core::Matrix& matrix, const core::Matrix& either,
                                         int experts)
      : matrix_(matrix),
        either_(either),
        scales_(matrix.scales),
        bytes_(kept(core::size_bytes(either.scales.dtype))),
        last_whole_word_(
            static_cast<int>(scales_.index(experts - 1, matrix.rows - 1, matrix.cols - 1)) -
            3 / static_cast<int>(bytes_)),
        last_whole_zero_(
            static_cast<int>(matrix.zero_index(experts - 1, matrix.rows - 1, matrix.cols - 1)) -
            3) {}

  __device__ __forceinline__ void start(unsigned lane, unsigned expert, unsigned first_row) {
    const unsigned row = first_row + (kPerLane ? lane / 4 % 2 : lane % kSetOutputs);
    job_scales_ = static_cast<unsigned>(scales_.row_index(expert, row));
    if (!kZeros) return;
    const core::Matrix& matrix = unhoisted(matrix_, expert);
    job_zeros_ = static_cast<unsigned>(matrix.zero_index(expert, row, 0));
    zero_shift_ = matrix.zero_shift(row);
  }

  __device__ __forceinline__ void fetch(unsigned lane, unsigned col, int cols, Stage stage) const {
    col += lane / kSetOutputs % 2 * kStepCols + (kPerLane ? lane % 4 * (kStepCols / 4) : 0);
    const unsigned block = either_.scales.col_block(min(col, cols - 1));
    auto* staged = reinterpret_cast<Values*>(stage.scales);
    // Unless each row has its own scales, a set has the same.
    const int own_rows = scales_.block_rows == 1 ? scales_.row_step : 0;
    staged[0].fetch(lane, scales_.data, bytes_,
                    job_scales_ + block * static_cast<unsigned>(either_.scales.col_stride),
                    2 * own_rows * scales_.row_stride, last_whole_word_, 0);
    if (!kZeros) return;
    const core::Zeros& zeros = matrix_.zeros;
    staged[1].fetch(lane, zeros.data, 1,
                    job_zeros_ + block * static_cast<unsigned>(either_.zeros.col_stride),
                    (either_.zeros.packed ? 1 : 2) * own_rows * zeros.row_stride, last_whole_zero_,
                    zero_shift_);
  }

 private:
  const core::Matrix& matrix_;
  const core::Matrix& either_;
  core::Scales scales_;
  unsigned bytes_;
  int last_whole_word_;
  int last_whole_zero_;
  unsigned job_scales_ = 0;
  unsigned job_zeros_ = 0;
  unsigned zero_shift_ = 0;
};

}  // namespace octomoe::cuda::stream
