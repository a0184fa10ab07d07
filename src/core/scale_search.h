// Choosing a four-bit group's scale and zero point for the least squared error.
//
// A candidate is a scale s and a zero point. With q the value of the code nearest to v / s,
//
//   error = Σv² − 2s·Σvq + s²·Σq²
//
// so two sums for each candidate rank them all. They also give the best scale for those codes,
// Σvq / Σq², which a format with float scales then takes.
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

  /// `value(col)` gives each of the group's.
  template <class Value>
  OCTOMOE_INLINE void try_on(int begin, int end, Value value) {
    constexpr int kVectors = kCount * sizeof(float) / sizeof(CandidateLanes);
    CandidateLanes inverse[kVectors];
    CandidateLanes zeros[kVectors];
    CandidateLanes crosses[kVectors] = {};
    CandidateLanes squared[kVectors] = {};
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
      }
    }
    memcpy(cross, crosses, sizeof cross);
    memcpy(squares, squared, sizeof squares);
  }

  /// The first with the least error, at its own scale or at the best one for its codes.
  [[nodiscard]] OCTOMOE_INLINE int best(bool refitted) const {
    float gain[kCount];  // Σv² − error, in units that keep it in range.
    for (int i = 0; i < kCount; ++i) {
      const float ratio = scale[i] / scale[0];
      const float steps = refitted ? cross[i] * cross[i] / larger(squares[i], 1.0F)
                                   : cross[i] + cross[i] - squares[i];
      gain[i] = ratio * ratio * steps;
    }
    int chosen = 0;
    for (int i = 1; i < kCount; ++i) chosen = gain[i] > gain[chosen] ? i : chosen;
    return chosen;
  }

  [[nodiscard]] OCTOMOE_INLINE float refitted_scale(int i) const {
    return scale[i] * (cross[i] / squares[i]);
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

/// E2M1, whose scales are bytes: `kCount` of them in a row down from `first`, within [1, `last`].
template <class F, int kCount>
struct ByteScales : Candidates<F, kCount> {
  std::uint32_t bits[kCount];

  OCTOMOE_INLINE ByteScales(int first, int last, DType dtype, float global) {
    for (int i = 0; i < kCount; ++i) {
      bits[i] = first - i < 1 ? 1 : first - i > last ? last : first - i;
      const auto byte = static_cast<std::uint8_t>(bits[i]);
      this->scale[i] = dtype == DType::fp8 ? fp8_to_float(byte) * global : e8m0_to_float(byte);
      this->zero[i] = 0;
    }
  }
};

}  // namespace octomoe::core
