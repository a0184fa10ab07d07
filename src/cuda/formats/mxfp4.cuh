// MXFP4: E2M1 codes, with a power of two for each 32 columns, which are one lane's.
//
// For BF16 products, the one multiplication that scales a code also lifts it back into range. So
// the scale carries a large power of two, its row's lift: as large as leaves the row's scales
// finite.
//
// For FP8 products the scale goes into a table of the values, which prmt looks up:
//
//   code   seem
//   E5M2   seeeeem0    exact for a window of 27 consecutive scales
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/formats/e2m1.cuh"

namespace octomoe::cuda {

template <>
struct Codec<core::Mxfp4> {
  __device__ __forceinline__ static DType scale_type(DType) { return DType::e8m0; }

  /// Each lane of a quad has its own columns of the same `kRows` rows. A lift only ever falls.
  template <int kRows>
  class Scales {
    static constexpr std::uint32_t kTwice =
        0x800080;  ///< One more in both exponents of a BF16 pair.

   public:
    __device__ __forceinline__ Scales() {
#pragma unroll
      for (std::uint32_t& lift : lifts_) lift = 126 * kTwice;
    }

    __device__ __forceinline__ static std::uint32_t widen(std::uint32_t bits, DType) {
      return bits;
    }

    /// Scale i is of row i % kRows. The whole warp calls it, and rescale(row, factor) must multiply
    /// that row's sums so far.
    template <int kCount, class Rescale>
    __device__ __forceinline__ void convert(std::uint32_t (&scales)[kCount], Rescale rescale) {
      std::uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        largest = max(largest, scales[i] = scales[i] * kTwice + lifts_[i % kRows]);
      if (!__any_sync(kAllLanes, largest >= 255 * kTwice)) [[likely]]
        return;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        // A NaN scale leaves no lift, and becomes infinite. Otherwise there is some room to spare.
        const int excess = static_cast<int>(largest_of_row<kRows>(scales, row) >> 23) - 254;
        const int fall = excess > 0 ? min(excess + 8, static_cast<int>(lifts_[row] >> 23)) : 0;
        lifts_[row] -= fall * kTwice;
#pragma unroll
        for (int i = row; i < kCount; i += kRows) scales[i] -= fall * kTwice;
        rescale(row, power_of_two(-fall));
      }
    }

    __device__ __forceinline__ float rest(int row) const {
      return power_of_two(126 - static_cast<int>(lifts_[row] >> 23));
    }

   private:
    std::uint32_t lifts_[kRows];
  };

  template <bool kZeros>
  class ToBf16 {
   public:
    ToBf16() = default;
    __device__ __forceinline__ ToBf16(std::uint32_t scale, unsigned) : scale_(scale) {}

    __device__ __forceinline__ std::uint32_t pair(const std::uint32_t* words, int index) const {
      return mul_bf16x2(e2m1_pair(words, index), scale_);
    }

   private:
    std::uint32_t scale_;
  };

  /// A row's window starts as 2^-20 to 2^6. Scales outside it move it, and if it cannot hold all of
  /// a stage's, the stage takes several passes. So that the sums stay finite, it never falls more
  /// than 2^90 below its highest so far: still smaller blocks count as zeros.
  template <int kRows>
  class ToFp8 {
    static constexpr int kLastPlace = 26;
    static constexpr int kMostFall = 90;

   public:
    static constexpr bool kE5m2 = true;
    static constexpr bool kScaleInTable = true;

    __device__ __forceinline__ ToFp8() {
#pragma unroll
      for (int& start : starts_) start = 127 - 20;
    }

    __device__ __forceinline__ static std::uint32_t widen(std::uint32_t bits, DType) {
      return bits;
    }

    /// Whether any is outside its window, where look_up is right only for zeros. Scale i is of row
    /// i % kRows.
    template <int kCount>
    __device__ __forceinline__ bool any_outside(const std::uint32_t (&scales)[kCount]) const {
      unsigned furthest = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) furthest = max(furthest, scales[i] - starts_[i % kRows]);
      return furthest > kLastPlace;
    }

    /// A bit for each of those.
    template <int kCount>
    __device__ __forceinline__ unsigned outside(const std::uint32_t (&scales)[kCount]) const {
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        bits |= scales[i] - starts_[i % kRows] > kLastPlace ? 1U << i : 0;
      return bits;
    }

    /// Moves the windows for one pass over the blocks whose bits are in `left`, and returns those
    /// that are left after it. rescale is as for Scales, and `is_first` whether the sums are still
    /// zeros. The whole warp calls it.
    template <int kCount, class Rescale>
    __device__ __forceinline__ unsigned move_windows(const std::uint32_t (&scales)[kCount],
                                                     unsigned left, bool is_first,
                                                     Rescale rescale) {
      std::uint32_t wanted[kCount];  // One more than each scale, or 0.
#pragma unroll
      for (int i = 0; i < kCount; ++i) wanted[i] = (left >> i & 1) != 0 ? scales[i] + 1 : 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int largest = static_cast<int>(largest_of_row<kRows>(wanted, row)) - 1;
        const int highest =
            is_first ? 0 : max(static_cast<int>(highest_ >> 8 * row & 255), starts_[row]);
        const bool fits = largest < 0 || (largest - starts_[row] <= kLastPlace &&
                                          largest - starts_[row] >= kLastPlace / 2);
        const int start =
            fits ? starts_[row] : max(largest - kLastPlace + 4, max(highest - kMostFall, 0));
        if (!is_first || largest == 255) {
          const int half = (starts_[row] - start) / 2;
          rescale(row, largest == 255
                           ? NAN
                           : power_of_two(half) * power_of_two(starts_[row] - start - half));
        }
        starts_[row] = start;
        highest_ = (highest_ & ~(255U << 8 * row)) | max(highest, start) << 8 * row;
#pragma unroll
        for (int i = row; i < kCount; i += kRows) {
          const auto scale = static_cast<int>(scales[i]);
          if (scale >= start || scale < max(highest, start) - kMostFall) left &= ~(1U << i);
        }
      }
      return left;
    }

    /// The lowest table is that of 2^-13.
    __device__ __forceinline__ float rest(int row) const {
      return power_of_two(starts_[row] - 127 + 13);
    }

    __device__ __forceinline__ std::uint32_t look_up(int row, std::uint32_t scale,
                                                     std::uint32_t word, int half) const {
      const unsigned place = scale - starts_[row];
      return look_up_codes({place * 0x04040400 + 0x0A080400, place * 0x04040404 + 0x12100E0C},
                           {place * 0x02020200 + 0x45444240, place * 0x02020202 + 0x49484746}, word,
                           half);
    }

   private:
    int starts_[kRows];  ///< The lowest scale of each row's window, as a code.
    unsigned highest_ =
        0;  ///< A byte for each row: at least the highest of its starts before the present one.
  };

 private:
  /// For exponents from -126 to 127.
  __device__ __forceinline__ static float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
  }

  /// Over the lane's quad.
  template <int kRows, int kCount>
  __device__ __forceinline__ static std::uint32_t largest_of_row(
      const std::uint32_t (&values)[kCount], int row) {
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = row; i < kCount; i += kRows) largest = max(largest, values[i]);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    return max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }
};

}  // namespace octomoe::cuda
