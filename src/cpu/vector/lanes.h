// Putting rows of activations in lanes. See Inputs for the layout.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/engine.h"
#include "cpu/vector/floats.h"

namespace octomoe::cpu {

template <class Isa>
struct Bundle {
  using F = Floats<Isa>;
  static constexpr int kLanes = Isa::kLanes;

  Word* data;
  int width;

  /// The one that starts at input `first`, from word `first_word` on.
  OCTOMOE_INLINE Bundle(const Inputs& inputs, int first, int first_word)
      : data(inputs.data + std::int64_t{first} * inputs.row_words),
        width(least(kLanes, inputs.count - first)) {
    data += first_word * width;
  }

  /// Takes `words` words from `offset` of each row, which may be read to the end of a vector.
  /// Meanwhile it prefetches the same of `later_count` more rows.
  void fill(const Word* const* rows, int offset, int words, int later_count) const {
    if (width == 1) {
      std::memcpy(data, rows[0] + offset, words * sizeof(Word));
      return;
    }
    const Word* sources[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) sources[lane] = rows[least(lane, width - 1)] + offset;
    for (int word = 0; word < words; word += kLanes) {
      for (int later = 0; word % kLineWords == 0 && later < later_count; ++later) {
        __builtin_prefetch(rows[kLanes + later] + offset + word, 0, 2);
      }
      typename Isa::Vector square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = F::load(sources[lane] + word);
      F::transpose(square);
      // A narrow bundle's vectors overlap. Its last must not reach what other threads write.
      const int left = (words - word) * width;
      const bool overruns = left < (kLanes - 1) * width + kLanes;
      Word spare[kLanes * kLanes];
      Word* target = overruns ? spare : data + word * width;
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) F::store(target + row * width, square[row]);
      if (overruns) {
        std::memcpy(data + word * width, spare, least(left, kLanes * width) * sizeof(Word));
      }
    }
  }
};

}  // namespace octomoe::cpu
