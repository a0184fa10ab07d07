// Weight decoders: how a warp brings two sets of 8 rows through shared memory, 128 columns at a
// step, and makes them BF16. A decoder is built on the host for the two sets' matrices, and has
//
//   kStageBytes                          the shared memory for one step
//   locate(set, expert, first_row)       where a set is; one thread does this for each job
//   Fetcher(decoder)                     a lane's state for copying
//     .start(locations), .fetch(step, stage)
//   Piece(decoder, stage)                the lane's part of a step, once it has landed
//     .pair(set, run, index)             two BF16 weights: columns 2 * index and the next of a run
//     .scale(set)                        what the step's sum is multiplied by
//
// Each quad takes one row of each set, and each of its lanes two runs of 16 columns, 64 apart.
// Past the last column, a decoder may give any finite weights. Past the last row, anything.
#pragma once

#include <bit>
#include <cstdint>

#include "core/layer.h"
#include "cuda/copy.cuh"
#include "cuda/octet.cuh"
#include "cuda/warp.cuh"

namespace octomoe::cuda::decode {

inline constexpr int kStepCols = 128;
inline constexpr int kRunCols = 16;
inline constexpr int kSetRows = 8;

/// A step of a BF16 row in shared memory. The padding spreads neighbouring rows over the banks.
inline constexpr int kBf16RowBytes = 2 * kStepCols + 16;

/// The lane's two runs of a step of a BF16 row.
__device__ __forceinline__ void read_bf16_runs(const std::uint8_t* row, std::uint32_t (&pairs)[2][8]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<uint4*>(pairs)[i] =
        reinterpret_cast<const uint4*>(row)[i / 2 * 8 + 2 * lane_in_quad() + i % 2];
  }
}

/// FP8 in aligned 16-byte words, with one scale for each row and step.
class Fp8Words {
  static constexpr int kCodeBytes = 2 * kSetRows * kStepCols;

  /// A scale narrower than a copy comes with the bytes before it in its word.
  struct StagedScale {
    std::uint32_t word;
    std::uint32_t skipped_bits;
  };

  struct Set {
    core::Matrix matrix;
    int scale_bytes;
    int scale_row_bytes;
    int scale_col_bytes;
    int block_shift;  ///< From a step to its column of scales.
    int scale_shift;  ///< From a scale's bits to FP32's.
    unsigned least_scale_bits;

    explicit Set(const core::Matrix& of) : matrix(of), scale_bytes(core::size_bytes(of.scales.dtype)) {
      const core::Scales& scales = matrix.scales;
      const std::int64_t row_stride = scales.block_rows == 1 ? scales.row_step * scales.row_stride : 0;
      scale_row_bytes = static_cast<int>(row_stride * scale_bytes);
      scale_col_bytes = static_cast<int>(scales.col_stride * scale_bytes);
      block_shift = std::countr_zero<unsigned>(scales.block_cols / kStepCols);
      scale_shift = scales.dtype == DType::e8m0 ? 23 : 32 - 8 * scale_bytes;
      least_scale_bits = scales.dtype == DType::e8m0 ? std::bit_cast<unsigned>(0x1p-127F) : 0;
    }
  };

  /// Odd rows swap their halves, so that neighbouring quads read different banks.
  __device__ static int word_offset(int row, int word) {
    return row * kStepCols + (word ^ row % 2 * 4) * 16;
  }

  Set sets_[2];

 public:
  static constexpr int kStageBytes = kCodeBytes + 2 * kSetRows * sizeof(StagedScale);

  static bool takes(const core::Matrix& matrix, int experts) {
    const core::Scales& scales = matrix.scales;
    const bool fits_locations =
        (matrix.row(experts - 1, matrix.rows) - matrix.data) >> 36 == 0 &&
        scales.index(experts - 1, matrix.rows - 1, matrix.cols - 1) >> 29 == 0;
    return matrix.is_aligned(16) && matrix.cols % kRunCols == 0 && matrix.rows % kSetRows == 0 &&
           (scales.block_rows == 1 || scales.constant_over_rows(kSetRows)) &&
           scales.constant_over_cols(kStepCols) && scales.first_col == 0 &&
           std::has_single_bit<unsigned>(scales.block_cols) && fits_locations;
  }

  Fp8Words(const core::Matrix& first, const core::Matrix& second) : sets_{Set(first), Set(second)} {}

  __device__ __forceinline__ uint2 locate(int set, int expert, int first_row) const {
    const core::Matrix& matrix = sets_[set].matrix;
    const int row = min(first_row, matrix.rows - kSetRows);
    return make_uint2((matrix.row(expert, row) - matrix.data) >> 4,
                      matrix.scales.row_index(expert, row) * sets_[set].scale_bytes);
  }

  /// The first 16 lanes take the first set and the rest the second: eight lanes to a row of codes,
  /// and one to a row's scale.
  class Fetcher {
   public:
    __device__ __forceinline__ explicit Fetcher(const Fp8Words& decoder) {
      const int lane = lane_index();
      const Set& set = decoder.sets_[lane / 16];
      const int row = lane / 8 % 2;
      const int word = lane % 8;
      lane_codes_ = set.matrix.data + row * set.matrix.row_stride_bytes + word * 16;
      two_rows_bytes_ = 2 * set.matrix.row_stride_bytes;
      lane_cols_ = set.matrix.cols - word * 16;
      code_target_ = word_offset(lane / 16 * kSetRows + row, word);
      lane_scales_ = static_cast<const char*>(set.matrix.scales.data) + word * set.scale_row_bytes;
      scale_bytes_ = set.scale_bytes;
      scale_col_bytes_ = set.scale_col_bytes;
      block_shift_ = set.block_shift;
      scale_target_ = row == 0 ? kCodeBytes + (2 * word + lane / 16) * sizeof(StagedScale) : 0;
    }

    __device__ __forceinline__ void start(const uint2 (&locations)[2]) {
      location_ = locations[lane_index() / 16];
    }

    __device__ __forceinline__ void fetch(int step, std::uint8_t* stage) const {
      const std::uint32_t target = shared_address(stage);
      const std::uint8_t* codes = lane_codes_ + std::uint64_t{location_.x + step * 8} * 16;
      if (step * kStepCols < lane_cols_) {
#pragma unroll
        for (int i = 0; i < kSetRows / 2; ++i, codes += two_rows_bytes_) {
          copy_16(target + code_target_ + i * 2 * kStepCols, codes);
        }
      }
      if (scale_target_ != 0) {
        const char* scale = lane_scales_ + (location_.y + (step >> block_shift_) * scale_col_bytes_);
        const unsigned skipped = reinterpret_cast<std::uintptr_t>(scale) % 4;
        copy_4(target + scale_target_, scale - skipped, skipped + scale_bytes_);
        reinterpret_cast<StagedScale*>(stage + scale_target_)->skipped_bits = 8 * skipped;
      }
    }

   private:
    const std::uint8_t* lane_codes_;
    const char* lane_scales_;
    std::int64_t two_rows_bytes_;
    uint2 location_{};
    int lane_cols_;
    int code_target_;
    int scale_target_;
    int scale_bytes_;
    int scale_col_bytes_;
    int block_shift_;
  };

  class Piece {
   public:
    __device__ __forceinline__ Piece(const Fp8Words& decoder, const std::uint8_t* stage) {
      const uint4 staged = reinterpret_cast<const uint4*>(stage + kCodeBytes)[quad_index()];
#pragma unroll
      for (int set = 0; set < 2; ++set) {
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          *reinterpret_cast<uint4*>(words_[set][run]) = *reinterpret_cast<const uint4*>(
              stage + set * kSetRows * kStepCols + word_offset(quad_index(), run * 4 + lane_in_quad()));
        }
        const Set& of = decoder.sets_[set];
        const std::uint32_t bits = set == 0 ? staged.x >> staged.y : staged.z >> staged.w;
        const float shifted = __uint_as_float(max(bits << of.scale_shift, of.least_scale_bits));
        const float half = core::fp16_to_float(static_cast<std::uint16_t>(bits));
        scales_[set] = of.matrix.scales.dtype == DType::fp16 ? half : shifted;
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
};

/// FP8 at any alignment, with any scale blocks. Each weight is scaled, then rounded to BF16.
class Fp8Bytes {
  core::Matrix matrices_[2];

 public:
  static constexpr int kStageBytes = 2 * kSetRows * kBf16RowBytes;

  Fp8Bytes(const core::Matrix& first, const core::Matrix& second) : matrices_{first, second} {}

  __device__ uint2 locate(int, int expert, int first_row) const { return make_uint2(expert, first_row); }

  /// Four lanes take each row, and the two sets follow each other.
  class Fetcher {
   public:
    __device__ explicit Fetcher(const Fp8Bytes& decoder) : decoder_(decoder) {}

    __device__ void start(const uint2 (&locations)[2]) { locations_ = locations; }

    __device__ __forceinline__ void fetch(int step, std::uint8_t* stage) const {
#pragma unroll 1
      for (int set = 0; set < 2; ++set) {
        const core::Matrix& matrix = decoder_.matrices_[set];
        const int expert = locations_[set].x;
        const int row = min(static_cast<int>(locations_[set].y) + quad_index(), matrix.rows - 1);
        auto* values = reinterpret_cast<std::uint16_t*>(stage + (set * kSetRows + quad_index()) * kBf16RowBytes);
#pragma unroll 2
        for (int i = lane_in_quad(); i < kStepCols; i += 4) {
          const int col = step * kStepCols + i;
          values[i] = core::float_to_bf16(col < matrix.cols ? matrix.value(expert, row, col) : 0.0F);
        }
      }
    }

   private:
    const Fp8Bytes& decoder_;
    const uint2* locations_ = nullptr;
  };

  class Piece {
   public:
    __device__ __forceinline__ Piece(const Fp8Bytes&, const std::uint8_t* stage) {
      read_bf16_runs(stage + quad_index() * kBf16RowBytes, pairs_[0]);
      read_bf16_runs(stage + (kSetRows + quad_index()) * kBf16RowBytes, pairs_[1]);
    }
    __device__ std::uint32_t pair(int set, int run, int index) const { return pairs_[set][run][index]; }
    __device__ float scale(int) const { return 1.0F; }

   private:
    alignas(16) std::uint32_t pairs_[2][2][8];
  };
};

}  // namespace octomoe::cuda::decode
