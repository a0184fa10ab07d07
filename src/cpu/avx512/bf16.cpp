// AVX-512 with BF16 dot products, and VBMI for its tables.
#include "cpu/avx512/bf16.h"

#include "cpu/avx512/vectors.h"
#include "cpu/isa.h"
#include "cpu/vector/make_engine.h"
#include "cpu/vector/products.h"

namespace octomoe::cpu {
namespace {

struct Avx512 : Avx512Vectors {};

struct Bf16Math : Bf16Values<Avx512> {
  static int panel_cols(const Inputs& /*inputs*/) { return 256; }
  static void multiply(const Product& product, Ahead& ahead) {
    Products<Bf16Math>::multiply(product, ahead);
  }
};

}  // namespace

const Engine kAvx512Bf16 = make_engine<Bf16Math>("cpu_avx512_bf16", 12, spin<Bf16Math>);

}  // namespace octomoe::cpu
