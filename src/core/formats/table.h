// Every weight format. Each is a type with
//
//   kFormat               its name
//   kStorage, kBits       the tensor's type, and the bits of one code
//   kScaled               whether it takes a scale
//   kZero                 its default zero point; with 0 it takes none
//   kTakesA8              whether activations may be rounded to 8 bits beside it
//   decode(row, col)      a code's value, before its zero point and scale
//
// and, if it is scaled,
//
//   kLargest              the value that quantising maps a block's largest magnitude to
//   encode(value, zero)   the nearest code
//   nearest(value, zero)  with four bits: that code's value less `zero`, for vectors too. E2M1's
//                         takes and gives a magnitude
//
// and, if it fixes its own scales,
//
//   kBlockCols            the columns of a row that share one
//   kScaleType            their type
//   kGlobalScale          whether each expert's matrix has an FP32 one too
#pragma once

#include <array>

#include "core/formats/floats.h"
#include "core/formats/fp8.h"
#include "core/formats/integers.h"
#include "core/formats/mxfp4.h"
#include "core/formats/nvfp4.h"
#include "octomoe/weight.h"

namespace octomoe::core {

/// Indexed by Format.
inline constexpr std::array kFormatNames = {"bf16",  "fp16", "fp32",  "fp8",  "int8",
                                            "uint8", "int4", "mxfp4", "nvfp4"};

inline const char* name_of(Format format) { return kFormatNames.at(static_cast<int>(format)); }

template <class F>
concept FixesScales = requires { F::kBlockCols; };

/// Returns visit(an object of the format's type).
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
OCTOMOE_INLINE constexpr auto visit_format(Format format, Visit visit) {
  switch (format) {
    case Format::bf16: return visit(Bf16{});
    case Format::fp16: return visit(Fp16{});
    case Format::fp32: return visit(Fp32{});
    case Format::fp8: return visit(Fp8{});
    case Format::int8: return visit(Int8{});
    case Format::uint8: return visit(Uint8{});
    case Format::int4: return visit(Int4{});
    case Format::mxfp4: return visit(Mxfp4{});
    case Format::nvfp4: return visit(Nvfp4{});
  }
  __builtin_unreachable();
}

/// The same facts as values.
struct FormatFacts {
  DType storage;
  int bits;
  bool scaled;
  int zero;
  bool takes_a8;
  int block_cols = 0;  ///< 0 unless it fixes its own scales.
  DType scale_type = DType::fp32;
  bool global_scale = false;

  [[nodiscard]] OCTOMOE_INLINE int codes_per_element() const { return bits < 8 ? 2 : 1; }
};

OCTOMOE_INLINE constexpr FormatFacts facts_of(Format format) {
  return visit_format(format, []<class F>(F) {
    FormatFacts facts{F::kStorage, F::kBits, F::kScaled, F::kZero, F::kTakesA8};
    if constexpr (FixesScales<F>) {
      facts.block_cols = F::kBlockCols;
      facts.scale_type = F::kScaleType;
      facts.global_scale = F::kGlobalScale;
    }
    return facts;
  });
}

/// For precision a8: what activations are rounded to, beside weights of this format.
OCTOMOE_INLINE constexpr Format activation_format(Format format) {
  return format == Format::int8 ? Format::int8 : Format::fp8;
}

/// For precision a8: the scale of a block of activations, beside weights of this format. Beside
/// four-bit ones it is a power of two, so that one scale for a whole row gives the same values, but
/// for those that become subnormal.
OCTOMOE_INLINE float activation_scale(Format format, float largest) {
  if (format == Format::int8) return fmaxf(largest * (1 / Int8::kLargest), kLeastScale);
  if (facts_of(format).bits != 4) return fp8_scale(largest);
  // 448 is 1.75 * 2^8, so a larger mantissa carries into the exponent.
  const std::uint32_t power = (bit_cast<std::uint32_t>(largest) + 0x1FFFFFU) & 0x7F800000U;
  return fmaxf(bit_cast<float>(power) * 0x1p-8F, kLeastScale);
}

/// The value of the code that a scaled activation becomes. NaN stays NaN.
OCTOMOE_INLINE float round_activation(Format format, float scaled) {
  return format == Format::int8 ? rintf(scaled) : fp8_to_float(float_to_fp8(scaled));
}

}  // namespace octomoe::core
