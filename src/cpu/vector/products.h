// A panel's product in vector registers, in two forms.
//
// With few inputs, each sum is a dot product along a row. With more, each lane has an input and
// weights are broadcast, so that nothing is summed across lanes and the bits of a sum do not depend
// on the other inputs. Beside what panels.h needs, the Math has
//   dot(a, b, c)        c plus the products of each lane's words
//   dot_half(a, b, c)   the same for the first half of the lanes, if that takes less time
//   kStepCols           the columns of a vector
#pragma once

#include <cstring>

#include "cpu/vector/panels.h"

namespace octomoe::cpu {

template <class Math>
class Products {
  using Isa = Math::Isa;
  using F = Floats<Isa>;
  using Vector = Isa::Vector;
  static constexpr int kLanes = Isa::kLanes;

  /// Three quarters of the registers hold sums.
  static constexpr int kMostSums = kLanes == 16 ? 24 : 12;
  static constexpr bool kHasHalf = requires { Math::dot_half; };

 public:
  static void multiply(const Product& product, Ahead& ahead) {
    const int count = product.inputs.count;
    if (!product.inputs.in_lanes) return along_rows(product, ahead);
    const int lines = core::ceil_div(product.lines, core::ceil_div(count, 3 * kLanes));
    for (int first = 0; first < count;) {
      const int bundles = core::ceil_div(count - first, kLanes);
      const int taken = bundles == 4 ? 2 : least(bundles, 3);
      const bool half = kHasHalf && count - first <= taken * kLanes - kLanes / 2;
      (taken == 3   ? (half ? across_lanes<3, kHasHalf> : across_lanes<3>)
       : taken == 2 ? (half ? across_lanes<2, kHasHalf> : across_lanes<2>)
                    : across_lanes<1>)(product, first, lines, ahead);
      first += taken * kLanes;
    }
  }

 private:
  static void along_rows(const Product& product, Ahead& ahead) {
    const int count = product.inputs.count;
    const int passes = core::ceil_div(count, kMostSums / 4);
    const int each = core::ceil_div(count, passes);
    for (int first = 0; first < count; first += each) {
      dot_rows<kMostSums / 4>(product, first, least(each, count - first),
                              core::ceil_div(product.lines, passes), ahead);
    }
  }

  static OCTOMOE_INLINE int words_of(const Product& product) {
    return Math::words(core::round_up(product.cols, Math::kStepCols));
  }

  template <int kInputs>
  static void dot_rows(const Product& product, int first, int count, int lines, Ahead& place) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return dot_rows<kInputs - 1>(product, first, count, lines, place);
    }
    constexpr int kRows = kInputs * 8 <= kMostSums ? 8 : 4;
    const int words = words_of(product);
    const Word* inputs[kInputs];
    for (int i = 0; i < kInputs; ++i) inputs[i] = product.rows[first + i] + product.first_word;
    Ahead ahead = place;
    lines = core::ceil_div(lines, kBlockRows / kRows * (words / kLanes));

    for (int row = 0; row < kBlockRows; row += kRows) {
      const Word* weights = product.panel + row * kPanelStride;
      Vector partial[kInputs][kRows] = {};
      for (std::int64_t word = 0; word < words; word += kLanes) {
        ahead.fetch(lines);
        Vector values[kInputs];
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) values[i] = F::load(inputs[i] + word);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const Vector weight = F::load(weights + r * kPanelStride + word);
#pragma GCC unroll 8
          for (int i = 0; i < kInputs; ++i)
            partial[i][r] = Math::dot(weight, values[i], partial[i][r]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
#pragma GCC unroll 2
        for (int r = 0; r < kRows; r += 4) {
          float* sums = product.sums + (first + i) * kSumStride + row + r;
          Float4 four = {};
          if (!product.first) std::memcpy(&four, sums, sizeof(four));
          four +=
              Isa::sum_each(partial[i][r], partial[i][r + 1], partial[i][r + 2], partial[i][r + 3]);
          std::memcpy(sums, &four, sizeof(four));
        }
      }
    }
    place = ahead;
  }

  static OCTOMOE_INLINE Vector dot([[maybe_unused]] bool half, Vector a, Vector b, Vector c) {
    if constexpr (kHasHalf) {
      if (half) return Math::dot_half(a, b, c);
    }
    return Math::dot(a, b, c);
  }

  /// With kHalf, the last bundle is at most half full.
  template <int kBundles, bool kHalf = false>
  static void across_lanes(const Product& product, int first, int lines, Ahead& place) {
    constexpr int kRows = kMostSums / 3 * (kBundles == 1 ? 2 : 1);
    const int words = words_of(product);
    Ahead ahead = place;
    lines = core::ceil_div(lines, kBlockRows / kRows * (words / kLanes));
    const Bundle<Isa> last(product.inputs, first + (kBundles - 1) * kLanes, product.first_word);
    const Word* inputs[kBundles];
    for (int b = 0; b < kBundles; ++b) {
      inputs[b] = Bundle<Isa>(product.inputs, first + b * kLanes, product.first_word).data;
    }

    for (int row = 0; row < kBlockRows; row += kRows) {
      const Word* weights = product.panel + row * kPanelStride;
      const auto sums = [&](int b, int r) __attribute__((always_inline)) {
        return product.sums + (first + b * kLanes + (row + r) % kLanes) * kSumStride +
               (row + r) / kLanes * kLanes;
      };
      Vector partial[kBundles][kRows];
      for_each<kBundles, kRows>([&](int b, int r) __attribute__((always_inline)) {
        partial[b][r] = product.first ? Vector{} : F::load(sums(b, r));
      });
      for (std::int64_t word = 0; word < words;) {
        ahead.fetch(lines);
#pragma GCC unroll 1
        for (const std::int64_t stop = word + kLanes; word < stop; ++word) {
          Vector values[kBundles];
#pragma GCC unroll 4
          for (int b = 0; b < kBundles; ++b) {
            values[b] = F::load(inputs[b] + word * (b + 1 < kBundles ? kLanes : last.width));
          }
          for_each<kBundles, kRows>([&](int b, int r) __attribute__((always_inline)) {
            const auto weight = static_cast<std::int32_t>(weights[r * kPanelStride + word]);
            partial[b][r] = dot(kHalf && b + 1 == kBundles, values[b],
                                F::of_bits(typename Isa::Words{} + weight), partial[b][r]);
          });
        }
      }
      for_each<kBundles, kRows>([&](int b, int r) __attribute__((always_inline)) {
        F::store(sums(b, r), partial[b][r]);
      });
    }
    place = ahead;
  }

  template <int kBundles, int kRows, class Visit>
  static OCTOMOE_INLINE void for_each(Visit visit) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int b = 0; b < kBundles; ++b) visit(b, r);
    }
  }
};

}  // namespace octomoe::cpu
