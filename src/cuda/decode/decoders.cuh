// Weight decoders: how a warp brings two sets of 8 rows through shared memory, a stage of two steps
// of 128 columns at a time, and makes them BF16. A decoder has
//
//   kCodeBytes, kScaleBytes        the shared memory for one stage
//   kSpareRegisters                those that a loader can give to its math warp
//   Loader(matrix, experts)        16 lanes pass the first set's matrix, and 16 the second's
//     .start(expert, row)          begins a job at that row of the lane's set
//     .fetch(col, stage)           starts copying a stage
//   Step(scale_type, stage, step)  the lane's part of a step, once it has landed
//     .pair(set, index)            two BF16 weights: the lane's columns 2 * index and the next
//     .scale(set)                  what the step's sum is multiplied by
//
// Each quad takes one row of each set, and each of its lanes 32 columns of each step.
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

inline constexpr int kLanePairs = kStepCols / 8;
inline constexpr int kBf16RowBytes = 2 * kStageCols;

/// The set that this lane fetches.
__device__ __forceinline__ int own_set() { return lane_index() / 16; }

/// Keeps a value in a register. ptxas would otherwise derive it again for every stage.
__device__ __forceinline__ unsigned kept(unsigned value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

/// A stage in shared memory.
struct Stage {
  std::uint8_t* codes;
  std::uint8_t* scales;
  std::uint8_t* rows;  ///< The activations.
};

/// Where a stage of BF16 rows keeps eight columns, so that neighbouring lanes read different banks.
/// They stay within their 128 bytes, or cp.async would ask L2 for each part of a line separately.
__device__ __forceinline__ unsigned bf16_offset(unsigned row, unsigned octet) {
  return row * kBf16RowBytes + (octet ^ octet / 8 % 2 ^ row % 2 * 2) * 16;
}

/// The lane's part of a step of a BF16 row.
struct Bf16Step {
  alignas(16) std::uint32_t pairs[kLanePairs];

  __device__ __forceinline__ Bf16Step(const std::uint8_t* rows, int row, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint4*>(pairs)[i] = *reinterpret_cast<const uint4*>(
          rows + (bf16_offset(row, 4 * lane_in_quad()) ^ i * 16) + step * 2 * kStepCols);
    }
  }
};

/// FP8 in aligned 16-byte words, with one scale for each row and step. Sixteen lanes copy a row of
/// codes, and each lane one scale.
class Fp8Words {
  static constexpr int kStepBytes = kSetRows * kStepCols;  // Of one set.

  /// A scale narrower than a copy comes with the rest of its word.
  struct alignas(8) StagedScale {
    std::uint32_t word;
    std::uint32_t shift;  ///< The bits before it.
  };

 public:
  static constexpr int kCodeBytes = 2 * kStageSteps * kStepBytes;
  static constexpr int kScaleBytes = kWarp * sizeof(StagedScale);
  static constexpr int kSpareRegisters = 16;

  static bool takes(const core::Matrix& matrix, int experts) {
    const core::Scales& scales = matrix.scales;
    const auto is_near = [](std::int64_t bytes) { return bytes >> 31 == 0; };
    return matrix.format == Format::fp8 && matrix.is_aligned(16) && matrix.cols % 16 == 0 &&
           matrix.rows % kSetRows == 0 && scales.constant_over_cols(kStepCols) &&
           is_near(matrix.row_stride_bytes) &&
           is_near(scales.index(experts - 1, matrix.rows - 1, matrix.cols - 1));
  }

  class Loader {
   public:
    __device__ __forceinline__ Loader(const core::Matrix& matrix, int experts)
        : codes_(matrix.data + lane_index() % 16 * 16),
          expert_stride_bytes_(matrix.expert_stride_bytes),
          row_stride_bytes_(static_cast<unsigned>(matrix.row_stride_bytes)),
          last_set_(matrix.rows - kSetRows),
          cols_(matrix.cols),
          scales_(matrix.scales),
          scale_bytes_(kept(core::size_bytes(matrix.scales.dtype))),
          last_whole_word_(
              static_cast<int>(scales_.index(experts - 1, matrix.rows - 1, matrix.cols - 1)) -
              3 / static_cast<int>(scale_bytes_)),
          lane_(kept(lane_index())) {}

    __device__ __forceinline__ void start(unsigned expert, int row) {
      const unsigned first = min(row, last_set_);
      job_codes_ =
          codes_ + expert * expert_stride_bytes_ + std::uint64_t{first} * row_stride_bytes_;
      job_scales_ = static_cast<unsigned>(scales_.row_index(expert, first + lane_ % kSetRows));
    }

    __device__ __forceinline__ void fetch(unsigned col, Stage stage) const {
      if (static_cast<int>(col + lane_ % 16 * 16) < cols_) {
        const std::uint8_t* source = job_codes_ + col;
        std::uint32_t target = shared_address(stage.codes) + lane_ / 8 * kStepBytes;
        asm("" : "+r"(target));  // Keeps the swizzle last: see copy_16.
        target ^= lane_ % 8 * 16;
#pragma unroll
        for (unsigned row = 0; row < kSetRows; ++row) {
          copy_16((target ^ row * 16) + row * kStepCols,
                  source + std::uint64_t{row} * row_stride_bytes_, cache_policy(Evict::first));
        }
      }
      const int block = scales_.col_block(min(col + lane_ / kSetRows % 2 * kStepCols, cols_ - 1));
      const unsigned index = job_scales_ + block * static_cast<unsigned>(scales_.col_stride);
      const auto address =
          reinterpret_cast<std::uintptr_t>(scales_.data) + std::uint64_t{index} * scale_bytes_;
      StagedScale* staged = reinterpret_cast<StagedScale*>(stage.scales) + lane_;
      if (static_cast<int>(index) <= last_whole_word_) {
        copy_4(shared_address(staged), reinterpret_cast<const void*>(address & ~std::uintptr_t{3}));
        staged->shift = 8 * (address % 4);
      } else {
        const auto* bytes = reinterpret_cast<const std::uint8_t*>(address);
        *staged = {bytes[0] | unsigned{bytes[scale_bytes_ - 1]} << 8, 0};
      }
    }

   private:
    const std::uint8_t* codes_;
    std::uint64_t expert_stride_bytes_;
    unsigned row_stride_bytes_;
    int last_set_;
    int cols_;
    core::Scales scales_;
    unsigned scale_bytes_;
    int last_whole_word_;  ///< The word of any later scale may reach past the tensor's end.
    unsigned lane_;
    const std::uint8_t* job_codes_ = nullptr;
    unsigned job_scales_ = 0;
  };

  class Step {
   public:
    __device__ __forceinline__ Step(DType scale_type, Stage stage, int step) {
      const float scale = own_scale(scale_type, stage);
#pragma unroll
      for (int set = 0; set < 2; ++set) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int word = (2 * lane_in_quad() + i) ^ quad_index();
          reinterpret_cast<uint4*>(words_[set])[i] = *reinterpret_cast<const uint4*>(
              stage.codes + (2 * set + step) * kStepBytes + quad_index() * kStepCols + word * 16);
        }
        scales_[set] = __shfl_sync(kAllLanes, scale, set * 16 + step * kSetRows + quad_index());
      }
    }

    /// Moves sign, exponent and mantissa to their BF16 places, which gives the value times 2^-120,
    /// subnormal codes included. The product undoes that exactly. A NaN code reads as 480.
    __device__ __forceinline__ std::uint32_t pair(int set, int index) const {
      std::uint32_t bits;  // Two codes, each sign-extended to 16 bits.
      asm("prmt.b32 %0, %1, 0, %2;"
          : "=r"(bits)
          : "r"(words_[set][index / 2]), "r"(index % 2 == 0 ? 0x9180 : 0xB3A2));
      asm("mul.bf16x2 %0, %1, %2;" : "=r"(bits) : "r"(bits << 4 & 0x87F087F0U), "r"(0x7B807B80));
      return bits;
    }

    __device__ __forceinline__ float scale(int set) const { return scales_[set]; }

   private:
    /// The scale in this lane's place, without a branch on its type.
    __device__ __forceinline__ static float own_scale(DType type, Stage stage) {
      const StagedScale staged = reinterpret_cast<const StagedScale*>(stage.scales)[lane_index()];
      const std::uint32_t bits = staged.word >> staged.shift;
      const bool e8m0 = type == DType::e8m0;
      const std::uint32_t moved = type == DType::bf16 ? bits << 16 : e8m0 ? bits << 24 >> 1 : bits;
      const float half = core::fp16_to_float(static_cast<std::uint16_t>(bits));
      const float value = __uint_as_float(max(moved, e8m0 ? __float_as_uint(0x1p-127F) : 0U));
      return type == DType::fp16 ? half : value;
    }

    alignas(16) std::uint32_t words_[2][kLanePairs / 2];
    float scales_[2];
  };
};

/// Any format at any alignment, with any scale blocks. Each weight is scaled, then rounded to BF16.
/// Two lanes convert each row.
struct Elementwise {
  static constexpr int kCodeBytes = 2 * kSetRows * kBf16RowBytes;
  static constexpr int kScaleBytes = 0;
  static constexpr int kSpareRegisters = 8;

  class Loader {
   public:
    __device__ Loader(const core::Matrix& matrix, int /*experts*/) : matrix_(matrix) {}

    __device__ void start(int expert, int row) {
      expert_ = expert;
      row_ = min(row + lane_index() / 2 % kSetRows, matrix_.rows - 1);
    }

    __device__ __forceinline__ void fetch(int first_col, Stage stage) const {
#pragma unroll 1
      for (int i = lane_index() % 2; i < kStageCols; i += 2) {
        const int col = first_col + i;
        reinterpret_cast<std::uint16_t*>(stage.codes +
                                         bf16_offset(lane_index() / 2, i / 8))[i % 8] =
            col < matrix_.cols ? core::float_to_bf16(matrix_.value(expert_, row_, col)) : 0;
      }
    }

   private:
    const core::Matrix& matrix_;
    int expert_ = 0;
    int row_ = 0;
  };

  class Step {
   public:
    __device__ __forceinline__ Step(DType, Stage stage, int step)
        : sets_{{stage.codes, quad_index(), step}, {stage.codes, kSetRows + quad_index(), step}} {}
    __device__ std::uint32_t pair(int set, int index) const { return sets_[set].pairs[index]; }
    __device__ float scale(int) const { return 1.0F; }

   private:
    Bf16Step sets_[2];
  };
};

}  // namespace octomoe::cuda::decode
