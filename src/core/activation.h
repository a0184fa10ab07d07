// The activation functions, in FP32 for the kernels and FP64 for the reference.
#pragma once

#include <cmath>

#include "core/element.h"
#include "core/portable.h"
#include "octomoe/experts.h"

namespace octomoe::core {

/// value * sigmoid(argument).
template <class Real>
OCTOMOE_INLINE Real times_sigmoid(Real value, Real argument) {
#ifdef __CUDA_ARCH__
  // Two special-function instructions, each good to about 2^-22.
  float power;
  float reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(argument * -1.4426950409F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0F + power));
  return value * reciprocal;
#else
  return value / (1 + std::exp(-argument));
#endif
}

/// The lesser of the two, or NaN if `value` is NaN.
template <class Real>
OCTOMOE_INLINE Real at_most(Real value, Real limit) {
  return value > limit ? limit : value;
}

/// Where tanh(z), as 1 - 2 / (1 + e^2z), would lose bits to cancellation.
inline constexpr float kSmallTanh = 0.5F;

/// tanh(z) / z from z^2, for floats or vectors of them. Below kSmallTanh it is good to 2e-8.
template <class Real>
OCTOMOE_INLINE Real tanh_ratio(Real square) {
  const Real high = square * 0.0172399142F - 0.0530448311F;
  return ((high * square + 0.133258707F) * square - 0.333331436F) * square + 1.0F;
}

/// cap * tanh(value / cap), or `value` itself if `cap` is infinite.
template <class Real>
OCTOMOE_INLINE Real capped(Real value, Real cap) {
  if (cap == Real(INFINITY)) return value;
#ifdef __CUDA_ARCH__
  // tanh.approx is good only to 2^-11.
  const float z = __fdividef(value, cap);
  const float far = cap - times_sigmoid(2 * cap, -2 * z);
  return fabsf(z) < kSmallTanh ? value * tanh_ratio(z * z) : far;
#else
  return cap * std::tanh(value / cap);
#endif
}

template <class Real>
OCTOMOE_INLINE Real gate_function(ActivationKind kind, Real g, Real alpha, Real cap) {
  switch (kind) {
    case ActivationKind::silu: return times_sigmoid(g, alpha * g);
    case ActivationKind::gelu: return g * Real(0.5) * std::erfc(g * Real(-0.70710678118654752));
    case ActivationKind::gelu_tanh:  // (1 + tanh(z)) / 2 is sigmoid(2z).
      return times_sigmoid(g, Real(1.5957691216057308) * g * (1 + Real(0.044715) * g * g));
    case ActivationKind::relu2: {
      const Real root = capped(g, cap);
      return root < 0 ? Real(0) : root * root;
    }
    case ActivationKind::situ: return times_sigmoid(capped(g, cap), g);
  }
  __builtin_unreachable();
}

/// One expert's activation. A limit or a cap that does not apply is infinite.
struct ExpertActivation {
  ActivationKind kind;
  bool gated;
  float alpha;
  float beta;
  float input_limit;
  float output_limit;
  float up_limit;
  float gate_cap;  ///< Finite only for situ and relu2.
  float up_cap;    ///< Finite only for situ.

  [[nodiscard]] OCTOMOE_INLINE bool is_plain_swiglu() const {
    return kind == ActivationKind::silu && gated && alpha == 1 && beta == 0 && up_limit == INFINITY;
  }

  /// The factor that the gate gives, which is the whole result when ungated.
  template <class Real>
  [[nodiscard]] OCTOMOE_INLINE Real gate(Real g) const {
    return at_most(gate_function(kind, at_most(g, Real(input_limit)), Real(alpha), Real(gate_cap)),
                   Real(output_limit));
  }
  template <class Real>
  [[nodiscard]] OCTOMOE_INLINE Real up(Real u) const {
    const Real clamped = -at_most(-at_most(u, Real(up_limit)), Real(up_limit));
    return capped(clamped, Real(up_cap)) + Real(beta);
  }
  template <class Real>
  [[nodiscard]] OCTOMOE_INLINE Real operator()(Real g, Real u) const {
    return gated ? gate(g) * up(u) : gate(g);
  }
};

/// A number that is either shared or given for each expert.
struct Parameter {
  Array values;  ///< [experts], or absent.
  float value = 0;

  [[nodiscard]] OCTOMOE_INLINE float of(int expert) const {
    return values ? values.at(expert) : value;
  }
};

struct LayerActivation {
  Parameter alpha;
  Parameter beta;
  Parameter limit;
  float gate_cap = INFINITY;
  float up_cap = INFINITY;
  ActivationKind kind = ActivationKind::silu;
  Clamp clamp = Clamp::input;
  bool gated = true;

  [[nodiscard]] OCTOMOE_INLINE ExpertActivation of(int expert) const {
    const float bound = limit.of(expert);
    return {.kind = kind,
            .gated = gated,
            .alpha = alpha.of(expert),
            .beta = beta.of(expert),
            .input_limit = clamp == Clamp::input ? bound : INFINITY,
            .output_limit = clamp == Clamp::output ? bound : INFINITY,
            .up_limit = bound,
            .gate_cap = gate_cap,
            .up_cap = up_cap};
  }
};

}  // namespace octomoe::core
