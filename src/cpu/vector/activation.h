// The activation functions of core/activation.h, a vector at a time.
#pragma once

#include <numbers>

#include "core/activation.h"
#include "cpu/vector/floats.h"

namespace octomoe::cpu {

template <class Isa>
class Activation {
  using F = Floats<Isa>;
  using Vector = Isa::Vector;

 public:
  static OCTOMOE_INLINE Vector apply(const core::ExpertActivation& how, Vector g, Vector u) {
    const Vector gate =
        F::at_most(gate_function(how, F::at_most(g, how.input_limit)), how.output_limit);
    if (!how.gated) return gate;
    const Vector clamped = F::at_least(F::at_most(u, how.up_limit), -how.up_limit);
    return gate * (capped(clamped, how.up_cap) + how.beta);
  }

 private:
  static OCTOMOE_INLINE Vector gate_function(const core::ExpertActivation& how, Vector g) {
    switch (how.kind) {
      case ActivationKind::silu: return g / (1 + exp(-how.alpha * g));
      case ActivationKind::gelu: return g * 0.5F * erfc(g * -0.70710678F);
      case ActivationKind::gelu_tanh:
        return g / (1 + exp(-1.5957691F * g * (1 + 0.044715F * g * g)));
      case ActivationKind::relu2: {
        const Vector root = capped(g, how.gate_cap);
        return root < 0 ? Vector{} : root * root;
      }
      case ActivationKind::situ: return capped(g, how.gate_cap) / (1 + exp(-g));
    }
    __builtin_unreachable();
  }

  static OCTOMOE_INLINE Vector capped(Vector value, float cap) {
    if (cap == INFINITY) return value;
    const Vector z = value * (1 / cap);
    const Vector far = cap - 2 * cap / (1 + exp(2 * z));
    return F::magnitude(z) < core::kSmallTanh ? value * core::tanh_ratio(z * z) : far;
  }

  template <class... Rest>
  static OCTOMOE_INLINE Vector polynomial(Vector x, float highest, Rest... rest) {
    Vector sum = F::all(highest);
    ((sum = Isa::multiply_add(sum, x, F::all(rest))), ...);
    return sum;
  }

  /// 2^n * e^r, with r within ln(2) / 2 of zero, where a least-squares fit is good to 1e-8.
  /// It is zero below -87.7, and infinite above 88.4.
  static OCTOMOE_INLINE Vector exp(Vector x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // Leaves n, biased, in a sum's lowest bits.
    x = F::at_least(F::at_most(x, 89), -88);
    const Vector biased =
        Isa::multiply_add(x, F::all(std::numbers::log2e_v<float>), F::all(kRounder));
    const Vector n = biased - kRounder;
    // NOLINTNEXTLINE(modernize-use-std-numbers): ln 2 in two parts, so that the first is exact.
    const Vector r = x - n * 0x1.62e4p-1F - n * 1.42860682e-6F;
    return polynomial(r, 0.00139336727F, 0.00836318153F, 0.0416664646F, 0.16666577F, 0.5F, 1.0F,
                      1.0F) *
           F::of_bits((F::bits(biased) & 0xFF) << 23);
  }

  /// For z of 0 or more, log(erfc(z) / t) + z^2 is smooth in t = 2 / (2 + z). This least-squares
  /// fit is good to 4e-7, until erfc underflows.
  static OCTOMOE_INLINE Vector erfc(Vector z) {
    const Vector t = 2 / (2 + F::magnitude(z));
    const Vector fit =
        polynomial(t, 0.0505670725F, -0.420332672F, 1.20106435F, -1.47551791F, 0.647240402F,
                   -0.152252613F, 0.418932695F, 0.99563321F, -1.26533483F);
    const Vector tail = t * exp(fit - z * z);
    return z < 0 ? 2 - tail : tail;
  }
};

}  // namespace octomoe::cpu
