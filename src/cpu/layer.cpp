// The layer on the CPU, in one parallel region with no barrier.
//
// Threads claim tokens to stage, then gate/up tasks, then down tasks. A gate/up task is some
// features of one group, activated before they are stored. A down task is a slice of `hidden` for
// all the groups, added in their order, and waits for each group only when it gets there. No sum
// crosses tasks, so the bits do not depend on how the work is cut, or on the number of threads.
#include <algorithm>
#include <memory>
#include <new>
#include <optional>
#include <utility>

#include "core/arena.h"
#include "cpu/crew.h"
#include "cpu/groups.h"
#include "cpu/interleaved.h"
#include "cpu/steps.h"
#include "cpu/tasks.h"

namespace octomoe::cpu {
namespace {

/// A chunk's activations take at most this much of the workspace.
constexpr std::int64_t kChunkBytes = std::int64_t{1} << 30U;

/// Enough to be bound by arithmetic. More would only push a down task's totals further out of L2.
constexpr int kChunkSlots = 1 << 15;

/// A down task's totals aim for this many floats, which leaves most of L2 to the weights and h.
constexpr int kCachedTotals = 1 << 16;

constexpr int kRowsAhead = 8;  ///< Of the output.

/// With room for a row's zeros, and for a vector read from its end.
int row_words(int cols, int block_words = core::kActivationBlock) {
  const int blocks = core::ceil_div(cols, core::kActivationBlock);
  return core::round_up(blocks * block_words, kLineWords) + kLineWords;
}

struct Buffers {
  Groups groups;
  Word* x;  ///< By token.
  Word* h;  ///< By group.
  float* totals;

  /// The sizes are those of FP32, which is the largest.
  Buffers(core::Arena& arena, const core::Layer& layer, std::int64_t tokens, int top_k)
      : groups(arena, layer.experts(), tokens * top_k),
        x(arena.take<Word>(tokens * row_words(layer.hidden()))),
        h(arena.take<Word>(tokens * top_k * row_words(layer.intermediate()))),
        totals(arena.take<float>(tokens * row_words(layer.hidden()))) {}
};

/// Rows [first, first + rows) of gate and up for one group, or of down for all.
struct Task {
  bool is_down;
  int group;
  int first;
  int rows;
};

/// What the threads share.
struct Chunk {  // NOLINT(*.Padding): each counter has a cache line of its own.
  const Engine& engine;
  const core::Layer& layer;
  const core::Batch& batch;
  int threads;
  Buffers buffers;
  int live_tokens = batch.live();
  std::optional<core::Matrix> interleaved = gate_with_up(layer);
  const Groups& groups = sorted_groups();
  int x_words = row_words(layer.hidden(), engine.block_words);
  int h_words = row_words(layer.intermediate(), engine.block_words);
  bool keep_fp32 = batch.x.values.dtype == DType::fp32;
  bool always_streams = layer.batch_invariant && engine.stream_invariantly != nullptr;
  decltype(Engine::multiply) multiply =
      always_streams ? engine.stream_invariantly : engine.multiply;
  int most_in_rows = always_streams          ? kMaxTileInputs
                     : layer.batch_invariant ? 0
                                             : std::max(engine.most_dotted, most_streamed());

  // With a8, a unit of gate/up is a block of h, which shares one scale.
  bool a8 = layer.precision == Precision::a8;
  int tile_features = kMaxTileRows / (layer.activation.gated ? 2 : 1);
  int unit_features = a8 ? core::kActivationBlock : tile_features * kBlockRows / kMaxTileRows;
  int lead = a8 ? layer.h_lead() : 0;
  int group_units = core::ceil_div(lead + layer.intermediate(), unit_features);

  Units token_units{{live_tokens, live_tokens, 1, 16, threads}};
  Units gate_up_units{
      {groups.count() * group_units, group_units, 1, tile_features / unit_features, threads}};
  Units down_units{plan_down()};
  alignas(kLineBytes) int staged = 0;

  const Groups& sorted_groups() {
    buffers.groups.sort(layer, batch, live_tokens);
    return buffers.groups;
  }

  [[nodiscard]] int most_streamed() const {
    const auto of = [&](const core::Matrix& matrix) {
      return engine.most_streamed(matrix, keep_fp32);
    };
    return std::min({of(layer.gate), of(layer.up), of(layer.down)});
  }

  /// Every down task reads all of h. With many rows that costs more than the weights, so tasks are
  /// as wide as L2 allows their totals to be, and of a number that the threads share evenly.
  [[nodiscard]] Units::Plan plan_down() const {
    constexpr int kMost = kMaxTileRows / kBlockRows;
    const int units = core::ceil_div(layer.hidden(), kBlockRows);
    if (groups.rows() <= 2 * groups.count()) return {units, units, 1, kMost, threads};
    const int fitting = kCachedTotals / (batch.tokens * kBlockRows);
    const int fewest = engine.block_words == core::kActivationBlock ? 8 : 4;  // FP32 doubles h.
    const int rounds = core::ceil_div(units, threads * std::clamp(fitting, fewest, kMost));
    const int each = core::ceil_div(units, threads * rounds);
    return {units, units, each, each, threads};
  }

  std::optional<Task> claim() {
    if (const auto [unit, count] = gate_up_units.claim(); count > 0) {
      const int start = unit % group_units * unit_features - lead;
      const int first = std::max(start, 0);
      const int end = std::min(start + count * unit_features, layer.intermediate());
      return Task{false, unit / group_units, first, end - first};
    }
    const auto [unit, count] = down_units.claim();
    if (count == 0) return std::nullopt;
    const int first = unit * kBlockRows;
    return Task{true, 0, first, std::min(count * kBlockRows, layer.hidden() - first)};
  }

  [[nodiscard]] Tile tile(const Task& task) const {
    const int expert = groups[task.group].expert;
    if (task.is_down) return {&layer.down, nullptr, expert, task.first, task.rows};
    if (interleaved) return {&*interleaved, nullptr, expert, 2 * task.first, 2 * task.rows};
    return {&layer.gate, layer.activation.gated ? &layer.up : nullptr, expert, task.first,
            task.rows};
  }

  [[nodiscard]] Word* x_row(int token) const { return buffers.x + std::int64_t{token} * x_words; }

  [[nodiscard]] Inputs h_of(const Group& group) const {
    return {buffers.h + std::int64_t{group.first_row} * h_words, h_words, group.rows,
            group.rows > most_in_rows, keep_fp32};
  }
};

class Worker final : Upcoming {
 public:
  Worker(Chunk& chunk, Scratch& scratch)
      : chunk_(chunk),
        engine_(chunk.engine),
        batch_(chunk.batch),
        groups_(chunk.groups),
        scratch_(scratch) {}

  void run() {
    stage_tokens();
    engine_.enter();
    for (next_ = chunk_.claim(); next_;) {
      task_ = *next_;
      task_.is_down ? down() : gate_up();
    }
    engine_.leave();
  }

 private:
  /// Also claims the next task, unless the one in hand has more groups to go.
  Tile tile() override {
    if (task_.is_down && task_.group + 1 < groups_.count()) {
      return chunk_.tile({true, task_.group + 1, task_.first, task_.rows});
    }
    next_ = chunk_.claim();
    return next_ && groups_.count() > 0 ? chunk_.tile(*next_) : Tile{};
  }

  void stage_tokens() {
    while (true) {
      const auto [first, count] = chunk_.token_units.claim();
      if (count == 0) break;
      for (int token = first; token < first + count; ++token) {
        bool used = false;
        for (int k = 0; k < batch_.top_k; ++k) used |= !groups_.skips(token * batch_.top_k + k);
        if (used) engine_.stage(chunk_.layer, batch_.x.from_row(token), chunk_.x_row(token));
      }
      add_finished(chunk_.staged, count);
    }
    await_finished(chunk_.staged, chunk_.live_tokens);
  }

  /// Fills in tokens_ and factors_.
  void look_up_slots(const Group& group) {
    for (int row = 0; row < group.rows; ++row) {
      const int slot = groups_.slot(group, row);
      tokens_[row] = batch_.top_k.quotient(slot);
      factors_[row] = batch_.factors(tokens_[row], slot - tokens_[row] * batch_.top_k);
    }
  }

  void gate_up() {
    Group& group = groups_[task_.group];
    look_up_slots(group);
    const Word* rows[kMaxTileInputs];
    for (int row = 0; row < group.rows; ++row) rows[row] = chunk_.x_row(tokens_[row]);
    const Inputs h = chunk_.h_of(group);
    // One row is its own bundle.
    Word* const alone = group.rows == 1 ? chunk_.x_row(tokens_[0]) : nullptr;
    const Tile weights = chunk_.tile(task_);
    const Inputs x = {alone, chunk_.x_words, h.count, h.in_lanes, h.keep_fp32};
    chunk_.multiply(weights, x, rows, *this, scratch_);
    if (chunk_.interleaved) part_sums(weights, h.count, scratch_.sums);
    const Tile features = {.expert = group.expert, .first_row = task_.first, .rows = task_.rows};
    engine_.activate(chunk_.layer, features, scratch_.sums, factors_, h);
    add_finished(group.finished, task_.rows);
  }

  void down() {
    // No later task is wider than a thread's first, so that one's totals serve again while cached.
    if (totals_ == nullptr)
      totals_ = chunk_.buffers.totals + std::int64_t{task_.first} * batch_.tokens;
    const int width = core::round_up(task_.rows, kBlockRows);
    std::fill_n(totals_, (batch_.combine ? batch_.tokens : 1) * width, 0.0F);
    if (groups_.count() == 0) tile();
    for (; task_.group < groups_.count(); ++task_.group) add_group(width);

    if (!batch_.combine) {
      for (int slot = 0; slot < batch_.slots(); ++slot) {
        if (groups_.skips(slot)) store(slot, totals_, false);  // Still zeros.
      }
      return;
    }
    for (int token = 0; token < batch_.tokens; ++token) {
      if (token + kRowsAhead < batch_.tokens) prefetch_output(token + kRowsAhead);
      if (batch_.leaves_skipped && groups_.skips(token)) continue;
      store(token, totals_ + std::int64_t{token} * width, batch_.add && token < chunk_.live_tokens);
    }
  }

  void add_group(int width) {
    Group& group = groups_[task_.group];
    look_up_slots(group);
    const Inputs h = chunk_.h_of(group);
    const Word* rows[kMaxTileInputs];
    float* totals[kMaxTileInputs];
    for (int row = 0; row < group.rows; ++row) {
      rows[row] = h.data + std::int64_t{row} * h.row_words;
      totals[row] = totals_ + std::int64_t{tokens_[row]} * width;
    }
    await_finished(group.finished, chunk_.layer.intermediate());
    const Tile weights = chunk_.tile(task_);
    chunk_.multiply(weights, h, rows, *this, scratch_);
    engine_.weigh(weights, scratch_.sums, group.rows, factors_, batch_.combine ? totals : nullptr);
    for (int row = 0; !batch_.combine && row < group.rows; ++row) {
      store(groups_.slot(group, row), scratch_.sums + row * kSumStride, false);
    }
  }

  /// A task's part of a row is too short for the hardware to see a stream.
  void prefetch_output(int row) const {
    const auto* first = static_cast<const char*>(batch_.out.address(row, task_.first));
    for (int at = 0; at < task_.rows * core::size_bytes(batch_.out.dtype); at += kLineBytes) {
      __builtin_prefetch(first + at, 1, 2);
    }
  }

  void store(int row, const float* sums, bool with_add) const {
    engine_.store(batch_, row, task_.first, task_.rows, sums, with_add);
  }

  Chunk& chunk_;
  const Engine& engine_;
  const core::Batch& batch_;
  const Groups& groups_;
  Scratch& scratch_;
  Task task_{};
  std::optional<Task> next_;
  float* totals_ = nullptr;  ///< [tokens, the task's width].
  int tokens_[kMaxTileInputs];
  core::SlotFactors factors_[kMaxTileInputs];
};

/// This thread's, or null if memory has run out. It is too large for a small stack, and cannot be
/// in the workspace, whose size does not depend on the number of threads. A thread keeps it until
/// it ends, so that a warm call faults in no pages.
Scratch* thread_scratch() {
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new (std::nothrow) Scratch);
  return scratch.get();
}

}  // namespace

int max_chunk_tokens(const core::Layer& layer, int top_k) {
  const std::int64_t token_words =
      2 * row_words(layer.hidden()) + std::int64_t{top_k} * row_words(layer.intermediate());
  return std::min(static_cast<int>(kChunkBytes / 4 / token_words), kChunkSlots / top_k);
}

std::size_t layer_workspace_bytes(const core::Layer& layer, int tokens, int top_k) {
  core::Arena arena;
  const Buffers measured(arena, layer, tokens, top_k);
  return arena.used_bytes();
}

void run_layer(const Engine& engine, const core::Layer& layer, const core::Batch& batch,
               std::byte* workspace, int threads, Crew* crew) {
  if (thread_scratch() == nullptr) throw std::bad_alloc();
  core::Arena arena(workspace);
  Chunk chunk{engine, layer, batch, threads, {arena, layer, batch.tokens, batch.top_k}};
  const auto work = [&chunk] {  // A thread without scratch leaves its tasks to the rest.
    Scratch* scratch = thread_scratch();
    if (scratch != nullptr) Worker(chunk, *scratch).run();
    return scratch != nullptr;
  };
  if (crew != nullptr) return crew->run(threads, work);
#pragma omp parallel num_threads(threads)
  work();
}

}  // namespace octomoe::cpu
