// Weight decoders: how a warp brings two sets of 8 rows through shared memory, a stage of two steps
// of 128 columns at a time, and makes them BF16. Each lane has its own decoder, which has
//
//   kStageBytes                  the shared memory for one stage
//   Decoder(matrix, experts)     the first 16 lanes pass the first set's, the rest the second's
//   start(expert, first_row)     begins the lane's set
//   fetch(col, stage)            starts copying a stage
//   Step(decoder, stage, step)   the lane's part of a step, once it has landed
//     .pair(set, run, index)     two BF16 weights: columns 2 * index and the next of a run
//     .scale(set)                what the step's sum is multiplied by
//
// Each quad takes one row of each set, and each of its lanes two runs of 16 columns, 64 apart.
// Past the last column, a decoder may give any finite weights. Past the last row, anything.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "cuda/cache.cuh"
#include "cuda/copy.cuh"
#include "cuda/warp.cuh"

namespace octomoe::cuda::decode {

inline constexpr int kStepCols = 128;
inline constexpr int kStageSteps = 2;
inline constexpr int kStageCols = kStageSteps * kStepCols;
inline constexpr int kSetRows = 8;

/// A stage of a BF16 row in shared memory. The padding spreads neighbouring rows over the banks.
inline constexpr int kBf16RowBytes = 2 * kStageCols + 16;

/// The set that this lane fetches.
__device__ __forceinline__ int own_set() { return lane_index() / 16; }

/// The lane's two runs of a step of a BF16 row.
struct Bf16Runs {
  alignas(16) std::uint32_t pairs[2][8];

  __device__ __forceinline__ void read(const std::uint8_t* row, int step) {
    const uint4* words = reinterpret_cast<const uint4*>(row) + step * 16 + 2 * lane_in_quad();
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<uint4*>(pairs)[i] = words[i / 2 * 8 + i % 2];
  }
};

/// FP8 in aligned 16-byte words, with one scale for each row and step.
/// Sixteen lanes copy a row of codes, and each lane one scale.
class Fp8Words {
  static constexpr int kCodeBytes = 2 * kSetRows * kStageCols;

  /// A scale narrower than a copy comes with the rest of its word.
  struct alignas(8) StagedScale {
    std::uint32_t word;
    std::uint32_t shift;  ///< The bits before it.
  };

  /// Odd rows swap the halves of each step, so that neighbouring quads read different banks.
  __device__ static int word_offset(int set, int row, int word) {
    return (set * kSetRows + row) * kStageCols + (word ^ row % 2 * 4) * 16;
  }

 public:
  static constexpr int kStageBytes = kCodeBytes + kWarp * sizeof(StagedScale);

  static bool takes(const core::Matrix& matrix, int experts) {
    const auto is_near = [](std::int64_t bytes) { return bytes >> 31 == 0; };
    const core::Scales& scales = matrix.scales;
    return matrix.is_aligned(16) && matrix.cols % 16 == 0 && matrix.rows % kSetRows == 0 &&
           scales.constant_over_cols(kStepCols) && is_near(matrix.row_stride_bytes) &&
           is_near(scales.index(experts - 1, matrix.rows - 1, matrix.cols - 1));
  }

  __device__ __forceinline__ Fp8Words(const core::Matrix& matrix, int experts)
      : matrix_codes_(matrix.data + lane_index() % 16 * 16),
        expert_stride_bytes_(matrix.expert_stride_bytes),
        row_stride_bytes_(static_cast<unsigned>(matrix.row_stride_bytes)),
        last_set_(matrix.rows - kSetRows),
        cols_(matrix.cols),
        scales_(matrix.scales),
        scale_bytes_(core::size_bytes(matrix.scales.dtype)),
        last_whole_word_(
            static_cast<int>(scales_.index(experts - 1, matrix.rows - 1, matrix.cols - 1)) -
            3 / static_cast<int>(scale_bytes_)) {}

  __device__ __forceinline__ void start(int expert, int first_row) {
    const unsigned row = min(first_row, last_set_);
    codes_ = matrix_codes_ + static_cast<unsigned>(expert) * expert_stride_bytes_ +
             std::uint64_t{row} * row_stride_bytes_;
    scale_index_ = static_cast<unsigned>(scales_.row_index(expert, row + lane_index() % kSetRows));
  }

  __device__ __forceinline__ void fetch(int col, std::uint8_t* stage) const {
    const std::uint32_t target = shared_address(stage);
    const int word = lane_index() % 16;
    if (col + word * 16 < cols_) {
      const std::uint64_t policy = cache_policy(Evict::first);
#pragma unroll
      for (unsigned row = 0; row < kSetRows; ++row) {
        copy_16(target + word_offset(own_set(), row, word),
                codes_ + col + std::uint64_t{row} * row_stride_bytes_, policy);
      }
    }
    const int block = scales_.col_block(min(col + word / kSetRows * kStepCols, cols_ - 1));
    const unsigned index = scale_index_ + block * static_cast<unsigned>(scales_.col_stride);
    const auto address =
        reinterpret_cast<std::uintptr_t>(scales_.data) + std::uint64_t{index} * scale_bytes_;
    StagedScale* staged = reinterpret_cast<StagedScale*>(stage + kCodeBytes) + lane_index();
    if (static_cast<int>(index) <= last_whole_word_) {
      copy_4(shared_address(staged), reinterpret_cast<const void*>(address & ~std::uintptr_t{3}));
      staged->shift = 8 * (address % 4);
    } else {
      const auto* bytes = reinterpret_cast<const std::uint8_t*>(address);
      *staged = {bytes[0] | unsigned{bytes[scale_bytes_ - 1]} << 8, 0};
    }
  }

  class Step {
   public:
    __device__ __forceinline__ Step(const Fp8Words& decoder, const std::uint8_t* stage, int step) {
      const float scale = decoder.own_scale(stage);
#pragma unroll
      for (int set = 0; set < 2; ++set) {
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          *reinterpret_cast<uint4*>(words_[set][run]) = *reinterpret_cast<const uint4*>(
              stage + step * kStepCols + word_offset(set, quad_index(), run * 4 + lane_in_quad()));
        }
        scales_[set] = __shfl_sync(kAllLanes, scale, set * 16 + step * kSetRows + quad_index());
      }
    }

    /// Moves sign, exponent and mantissa to their BF16 places, which gives the value times 2^-120,
    /// subnormal codes included. The product undoes that exactly. A NaN code reads as 480.
    __device__ __forceinline__ std::uint32_t pair(int set, int run, int index) const {
      std::uint32_t bits;  // Two codes, each sign-extended to 16 bits.
      asm("prmt.b32 %0, %1, 0, %2;"
          : "=r"(bits)
          : "r"(words_[set][run][index / 2]), "r"(index % 2 == 0 ? 0x9180 : 0xB3A2));
      asm("mul.bf16x2 %0, %1, %2;" : "=r"(bits) : "r"(bits << 4 & 0x87F087F0U), "r"(0x7B807B80));
      return bits;
    }

    __device__ __forceinline__ float scale(int set) const { return scales_[set]; }

   private:
    alignas(16) std::uint32_t words_[2][2][4];
    float scales_[2];
  };

 private:
  /// The scale that this lane copied, without a branch on its type.
  __device__ __forceinline__ float own_scale(const std::uint8_t* stage) const {
    const StagedScale staged =
        reinterpret_cast<const StagedScale*>(stage + kCodeBytes)[lane_index()];
    const std::uint32_t bits = staged.word >> staged.shift;
    const bool e8m0 = scale_bytes_ == 1;
    const std::uint32_t moved = bits << (32 - 8 * scale_bytes_) >> (e8m0 ? 1 : 0);
    const float half = core::fp16_to_float(static_cast<std::uint16_t>(bits));
    const float value = __uint_as_float(max(moved, e8m0 ? __float_as_uint(0x1p-127F) : 0U));
    return scales_.dtype == DType::fp16 ? half : value;
  }

  const std::uint8_t* matrix_codes_;
  std::uint64_t expert_stride_bytes_;
  unsigned row_stride_bytes_;
  int last_set_;
  int cols_;
  core::Scales scales_;
  unsigned scale_bytes_;
  int last_whole_word_;  ///< The word of any later scale may reach past the tensor's end.
  const std::uint8_t* codes_ = nullptr;
  unsigned scale_index_ = 0;
};

/// FP8 at any alignment, with any scale blocks. Each weight is scaled, then rounded to BF16.
/// Two lanes convert each row.
class Fp8Bytes {
 public:
  static constexpr int kStageBytes = 2 * kSetRows * kBf16RowBytes;

  __device__ Fp8Bytes(const core::Matrix& matrix, int /*experts*/) : matrix_(matrix) {}

  __device__ void start(int expert, int first_row) {
    expert_ = expert;
    row_ = min(first_row + lane_index() / 2 % kSetRows, matrix_.rows - 1);
  }

  __device__ __forceinline__ void fetch(int col, std::uint8_t* stage) const {
    auto* values = reinterpret_cast<std::uint16_t*>(stage + lane_index() / 2 * kBf16RowBytes);
#pragma unroll 2
    for (int i = lane_index() % 2; i < kStageCols; i += 2) {
      const float value = col + i < matrix_.cols ? matrix_.value(expert_, row_, col + i) : 0.0F;
      values[i] = core::float_to_bf16(value);
    }
  }

  class Step {
   public:
    __device__ __forceinline__ Step(const Fp8Bytes&, const std::uint8_t* stage, int step) {
      sets_[0].read(stage + quad_index() * kBf16RowBytes, step);
      sets_[1].read(stage + (kSetRows + quad_index()) * kBf16RowBytes, step);
    }
    __device__ std::uint32_t pair(int set, int run, int index) const {
      return sets_[set].pairs[run][index];
    }
    __device__ float scale(int) const { return 1.0F; }

   private:
    Bf16Runs sets_[2];
  };

 private:
  const core::Matrix& matrix_;
  int expert_ = 0;
  int row_ = 0;
};

}  // namespace octomoe::cuda::decode
