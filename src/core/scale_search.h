// Choosing a four-bit group's scale and zero point for the least squared error.
//
// A candidate is a scale s and a zero point. With q the value of the code nearest to v / s,
//
//   error = Σv² − 2s·Σvq + s²·Σq²
//
// so two sums for each candidate rank them all. They also give the best scale for those codes,
// Σvq / Σq², by which a format with float scales ranks them instead.
//
// Least squares shrinks: the result's projection on the values is short by the relative squared
// error. That is the same way in every matrix, and so adds up where noise would not. It is undone,
// for under 2% more squared error: a float scale is stored as Σv² / Σvq, and with byte scales the
// values are stretched by the format's usual shortfall before they are rounded.
//
// The loop over candidates is the one that is vectorised. Each sum so runs in column order on any
// machine, and with no product fused into it the CPU and the GPU choose alike.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/element.h"
#include "core/portable.h"

namespace octomoe::core {

/// Candidates that one instruction takes. Any x86 or Arm CPU has vectors of this size.
#ifdef __CUDACC__
using CandidateLanes = float;
#else
using CandidateLanes = float __attribute__((vector_size(16)));
#endif

/// Rounded before it is used. For the host, sources.cmake turns contraction off.
OCTOMOE_INLINE CandidateLanes unfused_product(CandidateLanes a, CandidateLanes b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// The candidates for one group. `F::nearest(value, zero)` is the value of the nearest code.
template <class F, int kCount>
struct Candidates {
  float scale[kCount];
  float zero[kCount];
  float cross[kCount];    ///< Σvq / s.
  float squares[kCount];  ///< Σq².
  float energy;           ///< Σv² / s², for the first.

  /// `value(col)` gives each of the group's.
  template <class Value>
  OCTOMOE_INLINE void try_on(int begin, int end, Value value) {
    constexpr int kVectors = kCount * sizeof(float) / sizeof(CandidateLanes);
    CandidateLanes inverse[kVectors];
    CandidateLanes zeros[kVectors];
    CandidateLanes crosses[kVectors] = {};
    CandidateLanes squared[kVectors] = {};
    CandidateLanes energies = {};
    memcpy(inverse, scale, sizeof scale);
    memcpy(zeros, zero, sizeof zero);
    for (CandidateLanes& each : inverse) each = 1 / each;
    for (int col = begin; col < end; ++col) {
      const CandidateLanes own = value(col) - CandidateLanes{};
      for (int i = 0; i < kVectors; ++i) {
        const CandidateLanes steps = unfused_product(own, inverse[i]);
        const CandidateLanes rounded = F::nearest(steps, zeros[i]);
        crosses[i] += unfused_product(steps, rounded);
        squared[i] += rounded * rounded;  // The product is exact.
        if (i == 0) energies += unfused_product(steps, steps);
      }
    }
    memcpy(cross, crosses, sizeof cross);
    memcpy(squares, squared, sizeof squares);
    memcpy(&energy, &energies, sizeof energy);
  }

  struct Best {
    int index;
    float scale;
    float zero;
    float kept;  ///< 1 less the relative squared error.
  };

  /// The first with the least error, at its own scale or at the best one for its codes.
  [[nodiscard]] OCTOMOE_INLINE Best best(bool refitted) const {
    float gain[kCount];  // Σv² − error, in units that keep it in range.
    float fit[kCount];
    for (int i = 0; i < kCount; ++i) {
      const float ratio = scale[i] / scale[0];
      fit[i] = refitted ? cross[i] / larger(squares[i], 1.0F) : 1;
      gain[i] = ratio * ratio * (refitted ? cross[i] * fit[i] : cross[i] + cross[i] - squares[i]);
    }
    float most = gain[0];
    Best chosen{0, scale[0] * fit[0], zero[0], 0};
    for (int i = 1; i < kCount; ++i) {
      const bool is_better = gain[i] > most;
      chosen.index = is_better ? i : chosen.index;
#ifdef __CUDA_ARCH__  // An index that varies would move the arrays out of registers.
      chosen.scale = is_better ? scale[i] * fit[i] : chosen.scale;
      chosen.zero = is_better ? zero[i] : chosen.zero;
#endif
      most = larger(most, gain[i]);
    }
#ifndef __CUDA_ARCH__  // Here selecting floats would branch.
    chosen.scale = scale[chosen.index] * fit[chosen.index];
    chosen.zero = zero[chosen.index];
#endif
    chosen.kept = most / energy;
    return chosen;
  }
};

/// INT4 round zero. Its codes reach 8 steps on one side and 7 on the other, so a negative scale
/// gives the longer side to a positive `extreme`, the value of largest magnitude.
template <class F>
OCTOMOE_INLINE Candidates<F, 16> centred_integers(float extreme) {
  Candidates<F, 16> candidates;
  for (int i = 0; i < 16; ++i) {
    const auto place = static_cast<float>(i);
    // The extreme's code before it saturates: −6.75 to −9.5, and then 6.67 to 7.67.
    const float steps = i < 12 ? -6.75F - place / 4 : (place + 8) / 3;
    candidates.scale[i] = extreme / steps;
    candidates.zero[i] = F::kZero;
  }
  return candidates;
}

/// INT4 with a zero point: the range spans 13.8 to 16.6 steps, with either zero point next to the
/// one that would centre it.
template <class F>
OCTOMOE_INLINE Candidates<F, 16> shifted_integers(float below, float above) {
  Candidates<F, 16> candidates;
  for (int i = 0; i < 16; ++i) {
    const float scale = (below + above) / (static_cast<float>(69 + (i & ~1)) / 5);
    const float centring = 7.5F + (below - above) / (scale + scale);
    candidates.scale[i] = scale;
    candidates.zero[i] = F::nearest(centring + (i % 2 == 0 ? -0.5F : 0.5F), 0.0F);
  }
  return candidates;
}

/// E2M1, whose scales are bytes. The candidates run down from `first`, within [1, `last`].
struct ByteScales {
  int first;
  int last;

  [[nodiscard]] OCTOMOE_INLINE std::uint8_t bits(int index) const {
    return static_cast<std::uint8_t>(smaller(last, larger(1, first - index)));
  }

  template <class F, int kCount>
  [[nodiscard]] OCTOMOE_INLINE Candidates<F, kCount> candidates(float factor) const {
    Candidates<F, kCount> candidates;
    for (int i = 0; i < kCount; ++i) {
      candidates.scale[i] = scale_from_bits(bits(i), F::kScaleType) * factor;
      candidates.zero[i] = 0;
    }
    return candidates;
  }
};

}  // namespace octomoe::core
