// How a warp brings a stage of weights through shared memory, in aligned 16-byte words, and makes
// them BF16. Past the last column it may give any finite weights, and past the last row anything.
#pragma once

#include <cstdint>

#include "core/layer.h"
#include "cuda/cache.cuh"
#include "cuda/codes.cuh"
#include "cuda/decode/scales.cuh"

namespace octomoe::cuda::decode {

/// `kZeros` is whether the matrix has zero points of its own, and `kPerLane` whether its scales
/// may change within a step.
template <class F, bool kZeros, bool kPerLane>
class Decoder {
  using Scales = ScaleLoader<F, kZeros, kPerLane>;
  static constexpr bool kPerStep = F::kScaled && !kPerLane;

  /// The codes lie as [set][line][row][128 bytes]. A lane has as many words in a step as a row has
  /// lines in a stage.
  static constexpr int kLines = kStageCols * F::kBits / 8 / kLineBytes;
  static constexpr int kSetLineBytes = kSetRows * kLineBytes;
  static constexpr int kWordCols = 128 / F::kBits;

  /// Permutes the words of a line, so that the lanes of two quads read different banks.
  __device__ __forceinline__ static unsigned swizzle(unsigned row, unsigned line) {
    return kLines == 1 ? row % 2 * 4 : kLines == 2 ? row : row % 2 + line % 2 * 2;
  }

 public:
  using Codes = F;
  static constexpr int kCodeBytes = 2 * kLines * kSetLineBytes;
  static constexpr int kScaleBytes = (kZeros ? 2 : 1) * Scales::kCount * sizeof(Staged);
  /// Those that a loader can give to its math warp.
  static constexpr int kSpareRegisters = kPerLane || kZeros ? 8 : 16;

  /// Sixteen lanes pass the first set's matrix, and sixteen the second's.
  class Loader {
   public:
    __device__ __forceinline__ Loader(const core::Matrix& matrix, int experts)
        : lane_(kept(lane_index())),
          codes_(matrix.data + own_word() * 16),
          expert_stride_bytes_(matrix.expert_stride_bytes),
          row_stride_bytes_(static_cast<unsigned>(matrix.row_stride_bytes)),
          last_set_(matrix.rows - kSetRows),
          cols_(matrix.cols),
          scales_(matrix, experts) {}

    /// Begins a job at that row of the lane's set.
    __device__ __forceinline__ void start(unsigned expert, int row) {
      const unsigned first = min(row, last_set_);
      job_codes_ = codes_ + expert * expert_stride_bytes_ +
                   std::uint64_t{first + own_row()} * row_stride_bytes_;
      if (F::kScaled) scales_.start(lane_, expert, first);
    }

    /// Starts copying a stage.
    __device__ __forceinline__ void fetch(unsigned col, Stage stage) const {
#pragma unroll
      for (unsigned skipped = 0; skipped < 8 * kLines; skipped += 16) {
        const bool exists = static_cast<int>(col + (skipped + own_word()) * kWordCols) < cols_;
        if (exists || !F::kScaled) fetch_words(col, skipped, exists, stage);
      }
      if (F::kScaled) scales_.fetch(lane_, col, cols_, stage);
    }

   private:
    /// A set's lanes copy 256 bytes of one row at a time, or all 128 of two.
    static constexpr int kRowsAtOnce = kLines == 1 ? 2 : 1;
    __device__ __forceinline__ unsigned own_word() const { return lane_ % (16 / kRowsAtOnce); }
    __device__ __forceinline__ unsigned own_row() const { return lane_ / 8 % kRowsAtOnce; }

    __device__ __forceinline__ void fetch_words(unsigned col, unsigned skipped, bool exists,
                                                Stage stage) const {
      const std::uint8_t* source = job_codes_ + col / kWordCols * 16 + skipped * 16;
      const unsigned line = lane_ / 16 * kLines + (skipped + own_word()) / 8;
      std::uint32_t target =
          shared_address(stage.codes) + line * kSetLineBytes + own_row() * kLineBytes;
      asm("" : "+r"(target));  // Keeps the swizzle last: see copy_16.
      target ^= (lane_ % 8 ^ swizzle(own_row(), line)) * 16;
#pragma unroll
      for (unsigned row = 0; row < kSetRows; row += kRowsAtOnce) {
        const std::uint32_t to = (target ^ swizzle(row, 0) * 16) + row * kLineBytes;
        const std::uint8_t* from = source + std::uint64_t{row} * row_stride_bytes_;
        if (exists) {
          copy_16(to, from, cache_policy(Evict::first));
        } else {
          copy_16_or_zeros(to, from, false);  // Stale floats might be NaN.
        }
      }
    }

    unsigned lane_;
    const std::uint8_t* codes_;
    std::uint64_t expert_stride_bytes_;
    unsigned row_stride_bytes_;
    int last_set_;
    int cols_;
    Scales scales_;
    const std::uint8_t* job_codes_ = nullptr;
  };

  /// The lane's part of a step, once it has landed.
  class Step {
   public:
    __device__ __forceinline__ Step(DType scale_type, Stage stage, int step) {
      const auto* staged = reinterpret_cast<const Staged*>(stage.scales);
      float own = 1;
      if (kPerStep) own = scale_from_word(staged[lane_index()].bits(), scale_type);
#pragma unroll
      for (int set = 0; set < 2; ++set) {
#pragma unroll
        for (int i = 0; i < kLines; ++i) {
          const unsigned word = (4 * step + lane_in_quad()) * kLines + i;
          reinterpret_cast<uint4*>(words_[set])[i] = *reinterpret_cast<const uint4*>(
              stage.codes + (set * kLines + word / 8) * kSetLineBytes + quad_index() * kLineBytes +
              (word % 8 ^ swizzle(quad_index(), word / 8)) * 16);
        }
        const int place = kPerLane ? (2 * set + step) * kWarp + lane_index()
                                   : (2 * set + step) * kSetRows + quad_index();
        scales_[set] = kPerStep ? __shfl_sync(kAllLanes, own, place) : 1;
        if (kPerLane) scalers_[set] = Scaler<F>(scale_from_word(staged[place].bits(), scale_type));
        offsets_[set] = zero_offset<F>(kZeros ? staged[Scales::kCount + place].zero() : F::kZero);
      }
    }

    __device__ __forceinline__ std::uint32_t pair(int set, int index) const {
      const std::uint32_t codes = code_pair<F>(words_[set], index, offsets_[set]);
      return kPerLane ? scalers_[set](codes) : codes;
    }

    /// What the step's sum is multiplied by.
    __device__ __forceinline__ float scale(int set) const { return scales_[set]; }

   private:
    alignas(16) std::uint32_t words_[2][4 * kLines];
    std::uint32_t offsets_[2];
    Scaler<F> scalers_[2];
    float scales_[2];
  };
};

}  // namespace octomoe::cuda::decode
