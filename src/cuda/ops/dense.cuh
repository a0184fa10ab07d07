// The product of a few weight rows and a few BF16 tokens, for matrices that every token goes
// through: a router's, and a shared expert's. These are too small for a ring of stages to pay.
//
// The warps share out the steps in turn, and the caller adds up their sums. Fragments come straight
// from global memory, at least 16 bytes to a lane. That permutes the columns, but in the same way
// for both operands. A sum's order depends only on the number of shares, not on the tile's shape.
//
// A lone warp is slow, and with a token or two most of its lanes would idle. So a tile may be
// folded: neighbouring quads then have the same weight row and the same token, but shares of their
// own. The products of one share's weights and another's tokens mean nothing.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/layer.h"
#include "cuda/formats/floats.cuh"
#include "cuda/formats/fp8.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int8.cuh"
#include "cuda/formats/mxfp4.cuh"
#include "cuda/formats/nvfp4.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/mma.cuh"

namespace octomoe::cuda {

/// Threads `thread` of `threads` bring a weight row into L2.
__device__ __forceinline__ void prefetch_row(const void* row, int bytes, int thread, int threads) {
#pragma unroll 1
  for (int at = thread * kLineBytes; at < bytes; at += threads * kLineBytes)
    prefetch_line(static_cast<const char*>(row) + at);
}

/// A lane's weight row. Only a scaled format needs its matrix.
struct DenseRow {
  const void* codes;
  const core::Matrix* matrix = nullptr;
  int index = 0;
};

/// Each quad has a weight row in each of `kSets` sets, and a token in each of `kGroups` groups. A
/// lane's loads for `kDepth` steps are in flight together.
template <class F, int kSets, int kGroups, int kDepth>
class DenseTile {
  static constexpr int kLaneCols = std::max(8, 128 / F::kBits);
  static constexpr int kStepCols = 4 * kLaneCols;
  static constexpr int kPairs = (kSets + 1) / 2;

  struct Step {
    alignas(16) std::uint32_t words[kSets][kLaneCols * F::kBits / 32];
    std::uint32_t scales[kSets];
    alignas(16) std::uint32_t x[kGroups][kLaneCols / 2] = {};
  };

 public:
  /// The lane's sum for its row of `set`, and token 2 * lane_in_quad() + `i` of `group`.
  __device__ __forceinline__ float& sum(int set, int group, int i) {
    return sums_[set / 2][group][set % 2 * 2 + i];
  }

  /// Multiplies the quad's share of the steps. `cols` is a whole number of a lane's loads.
  __device__ __forceinline__ void multiply(const DenseRow (&rows)[kSets],
                                           const void* const (&tokens)[kGroups], int cols,
                                           int share, int shares) {
    ScaleConverter<std::conditional_t<F::kBits == 4, F, core::Bf16>, kSets> converter;
    const int stride = shares * kStepCols;
#pragma unroll 1
    for (int first = share * kStepCols; __any_sync(kAllLanes, first < cols);
         first += kDepth * stride) {
      Step steps[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) load(rows, tokens, first + i * stride, cols, steps[i]);
      if constexpr (F::kBits == 32) {
        add_floats(steps);
      } else {
#pragma unroll
        for (Step& step : steps) {
          if constexpr (F::kBits == 16) {
            add(sums_, step, [&](int set, int index) { return step.words[set][index]; });
          } else if constexpr (F::kBits == 8) {
            add_bytes(rows, step);
          } else {
            add_nibbles(rows, converter, step);
          }
        }
      }
    }
    if constexpr (F::kBits == 4) {
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        scale_set(set, converter.rest(set) * rows[set].matrix->global_scale_at(0));
    }
  }

 private:
  using Sums = float[kPairs][kGroups][4];

  template <int kWords>
  __device__ __forceinline__ static void load_words(std::uint32_t (&words)[kWords], const void* row,
                                                    unsigned offset_bytes) {
    const auto* source =
        reinterpret_cast<const uint4*>(static_cast<const char*>(row) + offset_bytes);
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) reinterpret_cast<uint4*>(words)[i] = source[i];
  }

  /// Past the last column, the weights repeat and the tokens are zeros.
  __device__ __forceinline__ static void load(const DenseRow (&rows)[kSets],
                                              const void* const (&tokens)[kGroups], int first,
                                              int cols, Step& step) {
    const int own = first + lane_in_quad() * kLaneCols;
    const unsigned col = min(own, cols - kLaneCols);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      load_words(step.words[set], rows[set].codes, col / 8 * F::kBits);
      if (!F::kScaled) continue;
      const core::Scales& scales = rows[set].matrix->scales;
      step.scales[set] =
          core::load_scale_bits(scales.data, scales.dtype, scales.index(0, rows[set].index, col));
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (own < cols) load_words(step.x[group], tokens[group], col * 2);
    }
  }

  /// pair(set, index) is two BF16 weights.
  template <class Pair>
  __device__ __forceinline__ static void add(Sums& sums, const Step& step, Pair pair) {
#pragma unroll
    for (int index = 0; index < kLaneCols / 2; index += 2) {
#pragma unroll
      for (int set = 0; set < kSets; set += 2) {
        std::uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[i] = set + i % 2 < kSets ? pair(set + i % 2, index + i / 2) : 0;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const std::uint32_t* x = step.x[group];
          mma_bf16(sums[set / 2][group], a, pair_as_coded<F::kBits == 4>(x, index),
                   pair_as_coded<F::kBits == 4>(x, index + 1));
        }
      }
    }
  }

  /// A float is exactly three BF16 terms. Most routers were BF16 once, and need just the first.
  /// Zeros change no sum, so it does not matter which rows make the warp go on.
  __device__ __forceinline__ void add_floats(Step (&steps)[kDepth]) {
    const auto add_term = [&](const Step& step) {
      add(sums_, step, [&](int set, int index) {
        return __byte_perm(step.words[set][2 * index], step.words[set][2 * index + 1], 0x7632);
      });
    };
    constexpr int kWords = kSets * kLaneCols;
    const auto word = [](Step& step, int i) -> std::uint32_t& {
      return step.words[i / kLaneCols][i % kLaneCols];
    };
    std::uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kDepth * kWords; ++i) bits |= word(steps[i / kWords], i % kWords);
    if (!__any_sync(kAllLanes, (bits & 0xFFFF) != 0)) {
#pragma unroll
      for (const Step& step : steps) add_term(step);
      return;
    }
#pragma unroll
    for (Step& step : steps) {
#pragma unroll 1
      for (int term = 0; term < 3; ++term) {
        add_term(step);
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          std::uint32_t& rest = word(step, i);
          rest = __float_as_uint(__uint_as_float(rest) - __uint_as_float(rest & 0xFFFF0000U));
        }
      }
    }
  }

  /// A scale covers the step.
  __device__ __forceinline__ void add_bytes(const DenseRow (&rows)[kSets], const Step& step) {
    Sums products = {};
    add(products, step, [&](int set, int index) {
      return Codec<F>::unscaled(step.words[set], index, zero_offset(F::kZero));
    });
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const float scale = scale_from_word(step.scales[set], rows[set].matrix->scales.dtype);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i)
        sum(set, i / 2, i % 2) += scale * products[set / 2][i / 2][set % 2 * 2 + i % 2];
    }
  }

  template <class Converter>
  __device__ __forceinline__ void add_nibbles(const DenseRow (&rows)[kSets], Converter& converter,
                                              Step& step) {
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      step.scales[set] = Converter::widen(step.scales[set], rows[set].matrix->scales.dtype);
    converter.convert(step.scales, [&](int set, float factor) { scale_set(set, factor); });
    add(sums_, step, [&](int set, int index) {
      return Expander<F, false>(step.scales[set], F::kZero).pair(step.words[set], index);
    });
  }

  __device__ __forceinline__ void scale_set(int set, float factor) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) sum(set, i / 2, i % 2) *= factor;
  }

  Sums sums_ = {};
};

}  // namespace octomoe::cuda
