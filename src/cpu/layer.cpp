// The layer on the CPU, in one parallel region.
//
// The slots are sorted by expert and cut into groups. A gate/up task is some features of one group,
// activated before they are stored. A down task is a slice of `hidden` for all the groups, added in
// their order. No sum crosses tasks, so the bits do not depend on the number of threads.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "core/arena.h"
#include "core/backend.h"
#include "cpu/steps.h"

namespace octomoe::cpu {
namespace {

/// A chunk's activations take at most this much of the workspace.
constexpr std::int64_t kChunkBytes = std::int64_t{1} << 29U;

/// Some sorted rows of one expert: the inputs of one tile.
struct Group {
  int expert;
  int first_row;
  int rows;
};

std::int64_t padded(int cols) { return core::round_up(cols, kMaxTileRows) + kInputPadding; }

struct Buffers {
  std::int64_t x_stride;
  std::int64_t h_stride;
  int* next_row;  ///< For each expert, while sorting.
  int* slot_expert;
  int* row_slot;
  Group* groups;
  float* x;  ///< By token. After gate/up it holds down's sums instead, slice by slice.
  float* h;  ///< By sorted row.

  Buffers(core::Arena& arena, const core::Layer& layer, int tokens, int top_k)
      : x_stride(padded(layer.hidden())),
        h_stride(padded(layer.intermediate())),
        next_row(arena.take<int>(layer.experts())),
        slot_expert(arena.take<int>(std::int64_t{tokens} * top_k)),
        row_slot(arena.take<int>(std::int64_t{tokens} * top_k)),
        groups(arena.take<Group>(tokens * top_k / kMaxTileInputs + layer.experts())),
        x(arena.take<float>(tokens * x_stride)),
        h(arena.take<float>(tokens * h_stride * top_k)) {}
};

/// Rounds each activation block to what the weights' format can hold, for precision a8.
/// The first block lacks `lead` columns.
void round_to(Format format, float* row, int cols, int lead = 0) {
  for (int start = -lead; start < cols; start += core::kActivationBlock) {
    const int begin = std::max(start, 0);
    const int end = std::min(start + core::kActivationBlock, cols);
    float largest = 0;
    for (int col = begin; col < end; ++col) largest = std::max(largest, std::fabs(row[col]));
    const float scale = core::activation_scale(format, largest);
    const float factor = core::fp8_inverse_scale(scale);
    for (int col = begin; col < end; ++col) {
      row[col] = core::round_activation(format, row[col] * factor) * scale;
    }
  }
}

/// Hands out tasks 0 to count - 1. A thread claims one ahead, so that it can prefetch for it.
class Tasks {
 public:
  template <class Run>
  void share(int count, Run run) {
    for (int task = claim(); task < count;) {
      const int upcoming = claim();
      run(task, upcoming < count ? upcoming : task);
      task = upcoming;
    }
  }

 private:
  int claim() { return next_.fetch_add(1, std::memory_order_relaxed); }

  alignas(64) std::atomic<int> next_ = 0;
};

class Chunk {
 public:
  Chunk(const Kernels& kernels, const core::Layer& layer, const core::Batch& batch,
        core::Arena arena)
      : kernels_(kernels),
        layer_(layer),
        batch_(batch),
        buffers_(arena, layer, batch.tokens, batch.top_k),
        live_tokens_(batch.live()) {
    sort_slots();
  }

  /// Every thread of the region calls this.
  void run() {
#pragma omp for schedule(static)
    for (int token = 0; token < live_tokens_; ++token) stage_token(token);

    const int features = tile_rows(layer_.gate);
    const int tiles = core::ceil_div(layer_.intermediate(), features);
    gate_up_tasks_.share(group_count_ * tiles, [&](int task, int upcoming) {
      gate_up(
          buffers_.groups[task / tiles], task % tiles * features, features,
          layer_.gate.row(buffers_.groups[upcoming / tiles].expert, upcoming % tiles * features));
    });
#pragma omp barrier
    if (layer_.precision == Precision::a8) {
#pragma omp for schedule(static)
      for (int row = 0; row < row_count_; ++row)
        round_to(layer_.down.format, h_row(row), layer_.intermediate(), layer_.h_lead());
    }

    const int outputs = tile_rows(layer_.down);
    down_tasks_.share(core::ceil_div(layer_.hidden(), outputs), [&](int task, int upcoming) {
      down(task * outputs, outputs, upcoming * outputs);
    });
  }

 private:
  void sort_slots() {
    std::fill_n(buffers_.next_row, layer_.experts(), 0);
    for (int slot = 0; slot < batch_.slots(); ++slot) {
      const int token = batch_.top_k.quotient(slot);
      const std::int64_t id = batch_.ids.int_at(token, batch_.top_k.remainder(slot));
      const int expert = token < live_tokens_ ? layer_.subset.local(id) : -1;
      buffers_.slot_expert[slot] = expert;
      if (expert >= 0) ++buffers_.next_row[expert];
    }
    for (int expert = 0; expert < layer_.experts(); ++expert) {
      int rows = std::exchange(buffers_.next_row[expert], row_count_);
      for (int parts = core::ceil_div(rows, kMaxTileInputs); parts > 0; --parts) {
        const int part = core::ceil_div(rows, parts);
        buffers_.groups[group_count_++] = {expert, row_count_, part};
        row_count_ += part;
        rows -= part;
      }
    }
    for (int slot = 0; slot < batch_.slots(); ++slot) {
      const int expert = buffers_.slot_expert[slot];
      if (expert >= 0) buffers_.row_slot[buffers_.next_row[expert]++] = slot;
    }
  }

  /// Small tiles share a stream of weights evenly; large ones use each input more often.
  [[nodiscard]] int tile_rows(const core::Matrix& matrix) const {
    if (row_count_ > 4 * group_count_) return kMaxTileRows;
    return matrix.cols < 512 ? 32 : 16;
  }

  [[nodiscard]] float* x_row(int token) const { return buffers_.x + token * buffers_.x_stride; }
  [[nodiscard]] float* h_row(int row) const { return buffers_.h + row * buffers_.h_stride; }

  [[nodiscard]] core::SlotFactors factors(int slot) const {
    return batch_.factors(batch_.top_k.quotient(slot), batch_.top_k.remainder(slot));
  }

  void stage_token(int token) const {
    const core::Rows x = batch_.x.from_row(token);
    const int hidden = layer_.hidden();
    const void* source = x.values.data;
    const DType dtype = x.values.dtype;
    float* row = x_row(token);
    for (int col = 0; col < hidden; ++col) row[col] = core::load_float(source, dtype, col);
    std::fill_n(row + hidden, kInputPadding, 0.0F);
    if (x.scales) {
      for (int col = 0; col < hidden; ++col)
        row[col] *= x.scales.at(0, col / core::kActivationBlock);
    }
    if (layer_.rounds(x.values.dtype)) round_to(layer_.down.format, row, hidden);
  }

  void gate_up(const Group& group, int first, int width, const std::uint8_t* upcoming) const {
    const int count = std::min(width, layer_.intermediate() - first);
    const int* slots = buffers_.row_slot + group.first_row;
    const float* inputs[kMaxTileInputs];
    for (int i = 0; i < group.rows; ++i) inputs[i] = x_row(batch_.top_k.quotient(slots[i]));

    const core::ExpertActivation activation = layer_.activation.of(group.expert);
    TileSums gate;
    TileSums up;
    kernels_.multiply(
        {&layer_.gate, group.expert, first, count, inputs, group.rows,
         activation.gated ? layer_.up.row(group.expert, first) : upcoming, layer_.batch_invariant},
        gate);
    if (activation.gated) {
      kernels_.multiply({&layer_.up, group.expert, first, count, inputs, group.rows, upcoming,
                         layer_.batch_invariant},
                        up);
    }

    for (int i = 0; i < group.rows; ++i) {
      const core::SlotFactors weight = factors(slots[i]);
      float* h = h_row(group.first_row + i) + first;
      for (int r = 0; r < count; ++r) {
        const auto input = [&](const core::Matrix& matrix, const TileSums& sums) {
          return weight.preactivation(sums[i][r], matrix.bias_at(group.expert, first + r));
        };
        h[r] = activation(input(layer_.gate, gate), activation.gated ? input(layer_.up, up) : 0.0F);
      }
      if (first + count == layer_.intermediate()) std::fill_n(h + count, kInputPadding, 0.0F);
    }
  }

  void down(int first, int width, int upcoming_first) const {
    const core::Matrix& matrix = layer_.down;
    const int count = std::min(width, layer_.hidden() - first);
    float* totals = buffers_.x + std::int64_t{first} * batch_.tokens;  // [tokens, width]
    std::fill_n(totals, batch_.tokens * width, 0.0F);

    for (int index = 0; index < group_count_; ++index) {
      const Group& group = buffers_.groups[index];
      const float* inputs[kMaxTileInputs];
      for (int i = 0; i < group.rows; ++i) inputs[i] = h_row(group.first_row + i);
      const bool last = index + 1 == group_count_;
      TileSums sums;
      kernels_.multiply(
          {&matrix, group.expert, first, count, inputs, group.rows,
           matrix.row(buffers_.groups[last ? 0 : index + 1].expert, last ? upcoming_first : first),
           layer_.batch_invariant},
          sums);
      float bias[kMaxTileRows];
      for (int r = 0; r < count; ++r) bias[r] = matrix.bias_at(group.expert, first + r);

      for (int i = 0; i < group.rows; ++i) {
        const int slot = buffers_.row_slot[group.first_row + i];
        const float weight = factors(slot).output;
        for (int r = 0; r < count; ++r) sums[i][r] = (sums[i][r] + bias[r]) * weight;
        if (batch_.combine) {
          float* total = totals + std::int64_t{batch_.top_k.quotient(slot)} * width;
          for (int r = 0; r < count; ++r) total[r] += sums[i][r];
        } else {
          store(slot, first, count, sums[i], false);
        }
      }
    }

    if (batch_.combine) {
      for (int token = 0; token < batch_.tokens; ++token) {
        if (batch_.leaves_skipped && buffers_.slot_expert[token] < 0) continue;
        store(token, first, count, totals + std::int64_t{token} * width,
              batch_.add && token < live_tokens_);
      }
      return;
    }
    for (int slot = 0; slot < batch_.slots(); ++slot) {
      if (buffers_.slot_expert[slot] < 0) store(slot, first, count, totals, false);  // Still zeros.
    }
  }

  void store(int row, int first, int count, const float* sums, bool with_add) const {
    void* out = batch_.out.address(row, first);
    const DType dtype = batch_.out.dtype;
    for (int r = 0; r < count; ++r) {
      const float base = with_add ? batch_.add.at(row, first + r) : 0.0F;
      core::store_float(out, dtype, r, base + sums[r] * batch_.scale);
    }
  }

  Tasks gate_up_tasks_;
  Tasks down_tasks_;
  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): views that last for one call.
  const Kernels& kernels_;
  const core::Layer& layer_;
  const core::Batch& batch_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  Buffers buffers_;
  int live_tokens_;
  int row_count_ = 0;
  int group_count_ = 0;
};

}  // namespace

int max_chunk_tokens(const core::Layer& layer, int top_k) {
  const std::int64_t token_bytes =
      (padded(layer.hidden()) + top_k * padded(layer.intermediate())) * 4;
  return std::min(static_cast<int>(kChunkBytes / token_bytes), core::kMaxChunkSlots / top_k);
}

std::size_t layer_workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

void run_layer(const Kernels& kernels, const core::Layer& layer, const core::Batch& batch,
               std::byte* workspace, int threads) {
  Chunk chunk(kernels, layer, batch, core::Arena(workspace));
#pragma omp parallel num_threads(threads)
  chunk.run();
}

}  // namespace octomoe::cpu
