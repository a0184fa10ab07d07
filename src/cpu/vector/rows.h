// An Engine's steps on rows of activations: all but its product. For a Math of panels.h.
#pragma once

#include <cstring>

#include "core/batch.h"
#include "cpu/engine.h"
#include "cpu/vector/activation.h"
#include "cpu/vector/floats.h"
#include "cpu/vector/lanes.h"

namespace octomoe::cpu {

template <class Math>
class RowSteps {
  using Isa = Math::Isa;
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kBlock = core::kActivationBlock;

  /// One block of a row, and the zeros after a row's last.
  static constexpr int kRoom = kBlock + 2 * kLineWords;

  /// What gate's or up's sums still lack, for one block.
  struct Half {
    alignas(kLineBytes) float bias[kBlock];
    float scale;
  };

 public:
  static void stage(const core::Layer& layer, const core::Rows& x, Word* row) {
    const int cols = layer.hidden();
    for (int begin = 0; begin < cols; begin += kBlock) {
      const int count = least(kBlock, cols - begin);
      alignas(kLineBytes) float values[kRoom];
      F::read(x.values.address(0, begin), x.values.dtype, 1, count, values);
      const int padded = pad(values, begin, count, cols);
      float scale = x.scales ? x.scales.at(0, begin / kBlock) : 1;
      if (layer.rounds(x.values.dtype)) {
        if (x.scales) {
          for (int at = 0; at < count; at += kLanes)
            F::store(values + at, F::load(values + at) * scale);
        }
        scale = round(layer.down.format, values, count);
      }
      Math::encode(values, padded, scale, row + Math::words(begin));
    }
  }

  static void activate(const core::Layer& layer, const Tile& tile, const float* sums,
                       const core::SlotFactors* factors, const Inputs& h) {
    const core::ExpertActivation how = layer.activation.of(tile.expert);
    const bool a8 = layer.precision == Precision::a8;
    Half halves[2];
    halves[0].scale = layer.gate.global_scale_at(tile.expert);
    halves[1].scale = layer.up.global_scale_at(tile.expert);
    for (int begin = 0, count = 0; begin < tile.rows; begin += count) {
      const int col = tile.first_row + begin;
      count = least(kBlock - (a8 ? (col + layer.h_lead()) % kBlock : 0), tile.rows - begin);
      read_bias(layer.gate, tile.expert, col, count, halves[0].bias);
      read_bias(layer.up, tile.expert, col, count, halves[1].bias);

      for (int first = 0; first < h.count; first += kLanes) {
        alignas(kLineBytes) Word words[kLanes][kRoom];
        const Word* rows[kLanes];
        int padded = 0;
        for (int input = first; input < least(first + kLanes, h.count); ++input) {
          alignas(kLineBytes) float values[kRoom];
          activate_row(how, sums + input * kSumStride + begin * (how.gated ? 2 : 1), halves,
                       factors[input], count, values);
          padded = pad(values, col, count, layer.intermediate());
          const float scale = a8 ? round(layer.down.format, values, count) : 1;
          Word* own = h.data + std::int64_t{input} * h.row_words + Math::words(col);
          Math::encode(values, padded, scale, h.in_lanes ? words[input - first] : own);
          rows[input - first] = words[input - first];
        }
        if (h.in_lanes)
          Bundle<Isa>(h, first, Math::words(col)).fill(rows, 0, Math::words(padded), 0);
      }
    }
  }

  static void weigh(const Tile& tile, float* sums, int count, const core::SlotFactors* factors,
                    float* const* totals) {
    alignas(kLineBytes) float bias[kMaxTileRows];
    const bool biased = static_cast<bool>(tile.matrix->bias);
    const int rows = tile.rows;
    const Vector scale = F::all(tile.matrix->global_scale_at(tile.expert));
    if (biased) read_bias(*tile.matrix, tile.expert, tile.first_row, rows, bias);
    for (int input = 0; input < count; ++input, sums += kSumStride) {
      const Vector weight = F::all(factors[input].output);
      float* target = totals != nullptr ? totals[input] : sums;
      for (int row = 0; row < rows; row += kLanes) {
        const Vector sum = biased
                               ? Isa::multiply_add(F::load(sums + row), scale, F::load(bias + row))
                               : F::load(sums + row) * scale;
        const Vector before = totals != nullptr ? F::load(target + row) : Vector{};
        F::store(target + row, Isa::multiply_add(sum, weight, before));
      }
    }
  }

  static void store(const core::Batch& batch, int row, int first, int count, const float* sums,
                    bool with_add) {
    alignas(kLineBytes) float values[kMaxTileRows];
    if (with_add) F::read(batch.add.address(row, first), batch.add.dtype, 1, count, values);
    const Vector scale = F::all(batch.scale);
    for (int at = 0; at < count; at += kLanes) {
      const Vector base = with_add ? F::load(values + at) : Vector{};
      F::store(values + at, Isa::multiply_add(F::load(sums + at), scale, base));
    }
    F::write(values, count, batch.out.address(row, first), batch.out.dtype);
  }

 private:
  /// Puts zeros after the values if they end a row of `cols`, and returns how many there now are.
  static OCTOMOE_INLINE int pad(float* values, int begin, int count, int cols) {
    if (begin + count < cols) return count;
    const int padded = Math::padded_cols(cols) - begin;
    for (int at = count; at < padded; ++at) values[at] = 0;
    return padded;
  }

  static void read_bias(const core::Matrix& matrix, int expert, int first, int count, float* bias) {
    std::memset(bias, 0, core::round_up(count, kLanes) * sizeof(float));
    const core::Array& given = matrix.bias;
    if (given) F::read(given.address(expert, first), given.dtype, given.col_stride, count, bias);
  }

  static OCTOMOE_INLINE void activate_row(const core::ExpertActivation& how, const float* sums,
                                          const Half (&halves)[2], core::SlotFactors weight,
                                          int count, float* values) {
    const float scales[] = {weight.input * halves[0].scale, weight.input * halves[1].scale};
    for (int at = 0; at < count; at += kLanes) {
      const auto input = [&](int half) __attribute__((always_inline)) {
        const int place = how.gated ? at + (at / kStripRows + half) * kStripRows : at;
        return Isa::multiply_add(F::load(sums + place), F::all(scales[half]),
                                 F::load(halves[half].bias + at)) *
               weight.gate_up;
      };
      F::store(values + at, Activation<Isa>::apply(how, input(0), input(1)));
    }
  }

  /// For precision a8: turns a block into the values of its codes, as core::round_activation does,
  /// and returns its scale.
  static float round(Format format, float* values, int count) {
    Vector sizes = {};
    for (int at = 0; at < count; at += kLanes) {
      const Vector size = F::magnitude(F::load(values + at));
      sizes = size > sizes ? size : sizes;
    }
    float largest = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      largest = sizes[lane] > largest ? sizes[lane] : largest;
    const float scale = core::activation_scale(format, largest);
    const float factor = core::fp8_inverse_scale(scale);
    for (int at = 0; at < count; at += kLanes) {
      const Vector scaled = F::load(values + at) * factor;
      const Vector size = F::at_most(F::magnitude(scaled), core::kFp8Max);
      // Floats next to this are as far apart as the codes next to `size`, so the sum rounds it.
      const Vector binade = F::of_bits(F::bits(F::at_least(size, 0x1p-6F)) & 0x7F800000);
      const Vector rounder = format == Format::int8 ? F::all(0x1p23F) : binade * 0x1p20F;
      const Vector code = size + rounder - rounder;
      F::store(values + at, F::of_bits(F::bits(code) | (F::bits(scaled) & INT32_MIN)));
    }
    return scale;
  }
};

}  // namespace octomoe::cpu
