// A chunk's slots, sorted by expert and cut into groups.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/arena.h"
#include "core/batch.h"
#include "cpu/engine.h"

namespace octomoe::cpu {

/// Some sorted rows of one expert: the inputs of a tile.
struct Group {
  int expert;
  int first_row;
  int rows;
  int finished;  ///< How many columns of its `h` are written.
};

class Groups {
 public:
  Groups(core::Arena& arena, int experts, std::int64_t slots)
      : next_row_(arena.take<int>(experts)),
        slot_expert_(arena.take<int>(slots)),
        row_slot_(arena.take<int>(slots)),
        groups_(arena.take<Group>(slots / kMaxTileInputs + experts)) {}

  void sort(const core::Layer& layer, const core::Batch& batch, int live_tokens) {
    std::fill_n(next_row_, layer.experts(), 0);
    for (int slot = 0; slot < batch.slots(); ++slot) {
      const int token = batch.top_k.quotient(slot);
      const std::int64_t id = batch.ids.int_at(token, batch.top_k.remainder(slot));
      slot_expert_[slot] = token < live_tokens ? layer.subset.local(id) : -1;
      if (!skips(slot)) ++next_row_[slot_expert_[slot]];
    }
    for (int expert = 0; expert < layer.experts(); ++expert) {
      // Equal parts, in whole vectors of lanes but for the last.
      for (int left = std::exchange(next_row_[expert], rows_); left > 0;) {
        const int equal = core::ceil_div(left, core::ceil_div(left, kMaxTileInputs));
        const int part = std::min(core::round_up(equal, kLineWords), left);
        groups_[count_++] = {expert, rows_, part, 0};
        rows_ += part;
        left -= part;
      }
    }
    for (int slot = 0; slot < batch.slots(); ++slot) {
      if (!skips(slot)) row_slot_[next_row_[slot_expert_[slot]]++] = slot;
    }
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] Group& operator[](int index) const { return groups_[index]; }
  [[nodiscard]] int slot(const Group& group, int row) const {
    return row_slot_[group.first_row + row];
  }
  [[nodiscard]] bool skips(int slot) const { return slot_expert_[slot] < 0; }

 private:
  int* next_row_;  ///< For each expert, while sorting.
  int* slot_expert_;
  int* row_slot_;
  Group* groups_;
  int count_ = 0;
  int rows_ = 0;
};

}  // namespace octomoe::cpu
