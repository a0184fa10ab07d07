// AMX, in BF16 and INT8.
//
// Weights are the row-major operand and inputs in lanes the interleaved one, so weights need no
// packing. A pass multiplies the panel's two strips (tiles 4 and 5) by one or two bundles of inputs
// (6 and 7), and tile 2 * bundle + strip has their sums.
#include <immintrin.h>

#include <cstdint>

#include "cpu/amx/tiles.h"
#include "cpu/avx512/bf16.h"
#include "cpu/avx512/bf16_stream.h"
#include "cpu/avx512/vectors.h"
#include "cpu/isa.h"
#include "cpu/vector/make_engine.h"

namespace octomoe::cpu {
namespace {

struct Amx : Avx512Vectors {};
using F = Floats<Amx>;
using Vector = Amx::Vector;

constexpr int kPassInputs = 2 * tiles::kRows;

/// Calls visit<tile>(bundle, strip) for each tile of sums.
template <int kBundles, class Visit>
OCTOMOE_INLINE void for_each_sum(Visit visit) {
  visit.template operator()<0>(0, 0);
  visit.template operator()<1>(0, 1);
  if constexpr (kBundles == 2) {
    visit.template operator()<2>(1, 0);
    visit.template operator()<3>(1, 1);
  }
}

template <bool kInt8, int kBundles>
class Pass {
 public:
  OCTOMOE_INLINE Pass(const Product& product, int first)
      : weights_(product.panel),
        bundles_{{product.inputs, first, product.first_word},
                 {product.inputs, first + (kBundles - 1) * tiles::kRows, product.first_word}},
        sums_(product.sums + first * kSumStride) {}

  /// Multiplies the next line of each weight row.
  OCTOMOE_INLINE void step() {
    tiles::load<4>(weights_, kPanelStride);
    load_inputs<0>();
    tiles::multiply<kInt8, 0, 4, 6>();
    tiles::load<5>(weights_ + kStripRows * kPanelStride, kPanelStride);
    tiles::multiply<kInt8, 1, 5, 6>();
    if constexpr (kBundles == 2) {
      load_inputs<1>();
      tiles::multiply<kInt8, 2, 4, 7>();
      tiles::multiply<kInt8, 3, 5, 7>();
    }
    weights_ += kLineWords;
  }

  /// A bundle's next word, as floats.
  OCTOMOE_INLINE Vector take_word(int index) {
    Bundle<Amx>& bundle = bundles_[index];
    bundle.data += bundle.width;
    return F::load(bundle.data - bundle.width);
  }

  [[nodiscard]] OCTOMOE_INLINE float* sums(int bundle, int strip) const {
    return sums_ + bundle * tiles::kRows * kSumStride + strip * kStripRows;
  }

 private:
  /// A narrow bundle's lines overlap. The surplus lanes give sums that nothing uses.
  template <int kIndex>
  OCTOMOE_INLINE void load_inputs() {
    Bundle<Amx>& bundle = bundles_[kIndex];
    tiles::load<6 + kIndex>(bundle.data, bundle.width);
    bundle.data += kLineWords * bundle.width;
  }

  const Word* weights_;
  Bundle<Amx> bundles_[2];  // NOLINT(modernize-use-default-member-init): from arguments.
  float* sums_;
};

/// Runs Math::pass<bundles>(product, first input, lines to prefetch in each step, ahead).
template <class Math>
OCTOMOE_INLINE void in_passes(const Product& product, Ahead& place) {
  const int count = product.inputs.count;
  const int steps =
      core::ceil_div(count, kPassInputs) * core::ceil_div(product.cols, Math::kStepCols);
  const int lines = core::ceil_div(product.lines, steps);
  Ahead ahead = place;
  int first = 0;
  for (; count - first > tiles::kRows; first += kPassInputs) {
    Math::template pass<2>(product, first, lines, ahead);
  }
  if (first < count) Math::template pass<1>(product, first, lines, ahead);
  place = ahead;
}

struct Bf16Math : Bf16Values<Amx> {
  /// With one pass the sums stay in their tiles, and a narrow panel lets decoding overlap them. But
  /// each four-bit panel starts by reading every row's scales.
  static int panel_cols(const Inputs& inputs, int bits) {
    return inputs.count <= kPassInputs && bits != 4 ? 128 : 512;
  }

  static void multiply(const Product& product, Ahead& ahead) {
    in_passes<Bf16Math>(product, ahead);
  }

  template <int kBundles>
  static OCTOMOE_INLINE void pass(const Product& product, int first, int lines, Ahead& ahead) {
    Pass<false, kBundles> pass(product, first);
    const bool alone = product.inputs.count <= kPassInputs;
    if (product.opens || !alone) {
      for_each_sum<kBundles>([&]<int kTile>(int bundle, int strip) {
        product.first ? tiles::zero<kTile>()
                      : tiles::load<kTile>(pass.sums(bundle, strip), kSumStride);
      });
    }
    for (int col = 0, cols = product.cols; col < cols; col += kStepCols) {
      pass.step();
      ahead.fetch(lines);
    }
    if (product.closes || !alone) {
      for_each_sum<kBundles>([&]<int kTile>(int bundle, int strip) {
        tiles::store<kTile>(pass.sums(bundle, strip), kSumStride);
      });
    }
  }
};

/// For precision a8. Each block of an input is its codes and then a word with its scale; a panel's
/// row has its blocks' scales after all its codes. Integer sums move to FP32 after each block.
struct Int8Math {
  using Isa = Amx;
  static constexpr int kStepCols = core::kActivationBlock;
  static constexpr int kCodeWords = kStepCols / 4;

  static constexpr int words(int cols) { return cols / kStepCols * (kCodeWords + 1); }
  static constexpr int padded_cols(int cols) { return core::round_up(cols, kStepCols); }
  static int panel_cols(const Inputs& /*inputs*/, int /*bits*/) { return 4 * kStepCols; }

  /// The values are those of codes. A code cannot be NaN, so the scale is instead.
  static void encode(const float* values, int /*count*/, float scale, Word* out) {
    for (int at = 0; at < kStepCols; at += Amx::kLanes) {
      const Vector codes = F::load(values + at);
      if (_mm512_cmpunord_ps_mask(codes, codes) != 0) scale = NAN;
      _mm512_mask_cvtepi32_storeu_epi8(out + at / 4, 0xFFFF,
                                       _mm512_maskz_cvtps_epi32(0xFFFF, codes));
    }
    out[kCodeWords] = core::bit_cast<Word>(scale);
  }

  static void decode(const Columns& columns, Ahead& place) {
    const int count = columns.end - columns.begin;
    Ahead ahead = place;
    for (int row = 0; row < columns.strip.rows; ++row) {
      ahead.fetch(columns.row_lines);
      const std::uint8_t* codes = columns.strip.row(row) + columns.begin;
      Word* target = columns.panel + row * kPanelStride;
      int at = 0;
      for (; at + kLineBytes < count; at += kLineBytes)
        F::store(target + at / 4, F::load(codes + at));
      // Whatever follows meets the inputs' zeros.
      const __mmask64 rest = ~0ULL >> (at + kLineBytes - count);
      _mm512_storeu_si512(target + at / 4, _mm512_maskz_loadu_epi8(rest, codes + at));
    }
    place = ahead;
    for (int block = 0; block * kStepCols < count; ++block) {
      alignas(kLineBytes) float scales[kStripRows];
      F::store(scales, F::all(1));
      if (columns.scaled)
        read_row_scales<Amx>(columns.strip, columns.begin + block * kStepCols, scales);
      F::store(columns.panel + block * kPanelStride + kPanelWords, F::load(scales));
    }
  }

  static void multiply(const Product& product, Ahead& ahead) {
    in_passes<Int8Math>(product, ahead);
  }

  template <int kBundles>
  static OCTOMOE_INLINE void pass(const Product& product, int first, int lines, Ahead& ahead) {
    Pass<true, kBundles> pass(product, first);
    for (int block = 0; block * kStepCols < product.cols; ++block) {
      Amx::Words exact[2 * kBundles][tiles::kRows];
      for_each_sum<kBundles>([]<int kTile>(int, int) { tiles::zero<kTile>(); });
      pass.step();
      pass.step();
      ahead.fetch(lines);
      for_each_sum<kBundles>(
          [&]<int kTile>(int, int) { tiles::store<kTile>(exact[kTile], kLineWords); });
      Vector input_scales[kBundles];
      for (int bundle = 0; bundle < kBundles; ++bundle)
        input_scales[bundle] = pass.take_word(bundle);
      const bool starts = product.first && block == 0;
      for_each_sum<kBundles>([&]<int kTile>(int bundle, int strip) {
        const Word* scales =
            product.panel + (strip * kStripRows + block) * kPanelStride + kPanelWords;
        float* sums = pass.sums(bundle, strip);
        for (int row = 0; row < tiles::kRows; ++row, sums += kSumStride) {
          const Vector term =
              __builtin_convertvector(exact[kTile][row], Vector) * input_scales[bundle];
          F::store(sums, Amx::multiply_add(term, F::all(core::bit_cast<float>(scales[row])),
                                           starts ? Vector{} : F::load(sums)));
        }
      });
    }
  }
};

template <bool kInt8>
double spin_tiles() {
  constexpr int kRounds = 1 << 17;
  // Operands whose bits differ draw as much power as real ones.
  alignas(kLineBytes) Word operands[tiles::kRows * kLineWords];
  Word random = 1;
  for (Word& word : operands) word = ((random *= 0x9E3779B1) & 0x80FF80FF) | 0x3F003F00;
  tiles::configure();
  for_each_sum<2>([&]<int kTile>(int, int) { tiles::load<4 + kTile>(operands, kLineWords); });
  for (int round = 0; round < kRounds; ++round) {
    for_each_sum<2>(
        []<int kTile>(int, int) { tiles::multiply<kInt8, kTile, 4 + kTile % 2, 6 + kTile / 2>(); });
  }
  tiles::release();
  return 2.0 * tiles::kRows * tiles::kRows * (kInt8 ? 64 : 32) * 4 * kRounds;
}

template <class Math>
constexpr Engine tile_engine(const char* name, double (*spin)()) noexcept {
  Engine engine = make_engine<Math>(name, 0, spin);
  engine.enter = [] { tiles::configure(); };
  engine.leave = [] { tiles::release(); };
  return engine;
}

void multiply_tile(const Tile& tile, const Inputs& inputs, const Word* const* rows,
                   Upcoming& upcoming, Scratch& scratch) {
  if (inputs.in_lanes) return Panels<Bf16Math>::multiply(tile, inputs, rows, upcoming, scratch);
  if (Bf16Stream<Bf16Math>::serves(tile, inputs.count)) {
    return Bf16Stream<Bf16Math>::multiply(tile, rows, inputs.count, upcoming, scratch);
  }
  // One row is its own bundle.
  const Inputs lanes = {inputs.count == 1 ? inputs.data : nullptr, inputs.row_words, inputs.count,
                        true};
  Panels<Bf16Math>::multiply(tile, lanes, rows, upcoming, scratch);
}

constexpr Engine bf16_engine() noexcept {
  Engine engine = tile_engine<Bf16Math>("cpu_amx_bf16", spin_tiles<false>);
  engine.most_dotted = 4;  // Up to here, streaming the weights past vector registers is faster.
  engine.multiply = multiply_tile;
  return engine;
}

}  // namespace

const Engine kAmxBf16 = bf16_engine();
const Engine kAmxInt8 = tile_engine<Int8Math>("cpu_amx_int8", spin_tiles<true>);

}  // namespace octomoe::cpu
