// AVX-512 with BF16 dot products, and VBMI for its tables.
#include "cpu/avx512/bf16.h"

#include "cpu/avx512/bf16_stream.h"
#include "cpu/avx512/vectors.h"
#include "cpu/isa.h"
#include "cpu/vector/make_engine.h"
#include "cpu/vector/products.h"

namespace octomoe::cpu {
namespace {

struct Avx512 : Avx512Vectors {};

struct Bf16Math : Bf16Values<Avx512> {
  static int panel_cols(const Inputs& /*inputs*/, int /*bits*/) { return 2 * kPanelWords; }

  /// Zen 4 works on 256 bits at a time. GCC would add moves round the intrinsic's casts.
  static OCTOMOE_INLINE Vector dot_half(Vector a, Vector b, Vector c) {
    asm("vdpbf16ps %t2, %t1, %t0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }

  static void multiply(const Product& product, Ahead& ahead) {
    Products<Bf16Math>::multiply(product, ahead);
  }
};

void multiply_tile(const Tile& tile, const Inputs& inputs, const Word* const* rows,
                   Upcoming& upcoming, Scratch& scratch) {
  if (inputs.in_lanes || !Bf16Stream<Bf16Math>::serves(tile, inputs.count)) {
    return Panels<Bf16Math>::multiply(tile, inputs, rows, upcoming, scratch);
  }
  Bf16Stream<Bf16Math>::multiply(tile, rows, inputs.count, upcoming, scratch);
}

constexpr Engine bf16_engine() noexcept {
  // On Zen 4 the stream and the lanes are level from 16 to 24 inputs.
  Engine engine = make_engine<Bf16Math>("cpu_avx512_bf16", 20, spin<Bf16Math>);
  engine.multiply = multiply_tile;
  return engine;
}

}  // namespace

const Engine kAvx512Bf16 = bf16_engine();

}  // namespace octomoe::cpu
