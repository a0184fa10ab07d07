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

template <class Real>
OCTOMOE_INLINE Real gate_function(ActivationKind kind, Real g, Real alpha) {
  switch (kind) {
    case ActivationKind::silu: return times_sigmoid(g, alpha * g);
    case ActivationKind::gelu: return g * Real(0.5) * std::erfc(g * Real(-0.70710678118654752));
    case ActivationKind::gelu_tanh:  // (1 + tanh(z)) / 2 is sigmoid(2z).
      return times_sigmoid(g, Real(1.5957691216057308) * g * (1 + Real(0.044715) * g * g));
    default: return g < 0 ? Real(0) : g * g;
  }
}

/// One expert's activation. A limit that does not apply is infinite.
struct ExpertActivation {
  ActivationKind kind;
  bool gated;
  float alpha;
  float beta;
  float input_limit;
  float output_limit;
  float up_limit;

  [[nodiscard]] OCTOMOE_INLINE bool is_plain_swiglu() const {
    return kind == ActivationKind::silu && gated && alpha == 1 && beta == 0 && up_limit == INFINITY;
  }

  /// The factor that the gate gives, which is the whole result when ungated.
  template <class Real>
  [[nodiscard]] OCTOMOE_INLINE Real gate(Real g) const {
    return at_most(gate_function(kind, at_most(g, Real(input_limit)), Real(alpha)),
                   Real(output_limit));
  }
  template <class Real>
  [[nodiscard]] OCTOMOE_INLINE Real up(Real u) const {
    return -at_most(-at_most(u, Real(up_limit)), Real(up_limit)) + Real(beta);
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
            .up_limit = bound};
  }
};

}  // namespace octomoe::core
