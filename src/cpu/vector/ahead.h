// Prefetching the next block's weights into L2, a few lines at a time, while this block is worked
// on. Rows are decoded side by side, but memory is fastest when asked in address order.
#pragma once

#include <cstdint>

#include "cpu/engine.h"
#include "cpu/vector/floats.h"

namespace octomoe::cpu {

OCTOMOE_INLINE void prefetch(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weights, as a pointer may not.
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

/// Consecutive lines. The last of a list has none.
struct Run {
  std::uintptr_t begin;
  std::intptr_t lines;
};

/// A place in a list of runs. A loop takes a copy, which then stays in registers.
class Ahead {
 public:
  OCTOMOE_INLINE explicit Ahead(const Run* runs)
      : run_(runs), at_(runs->begin), left_(runs->lines) {}

  OCTOMOE_INLINE void fetch(int lines) {
    for (; lines > 0 && left_ > 0; --lines) {
      prefetch(at_);
      at_ += kLineBytes;
      if (--left_ == 0) *this = Ahead(run_ + 1);
    }
  }

 private:
  const Run* run_;
  std::uintptr_t at_;
  std::intptr_t left_;
};

/// The memory of columns [begin, end) of two strips, with their scales and zero points first.
class Runs {
 public:
  OCTOMOE_INLINE Runs(const Tile& tile, int first_strip, int begin, int end) {
    const Strip strips[] = {tile.strip(first_strip), tile.strip(first_strip + 1)};
    for (const Strip& strip : strips) {
      if (strip.rows > 0 && begin == 0) add_scales(strip);
    }
    for (const Strip& strip : strips) {
      if (strip.rows == 0) continue;
      const int bits = core::facts_of(strip.matrix->format).bits;
      add_rows(strip.row(0) + begin * bits / 8, (end - begin) * bits / 8, strip.rows,
               strip.matrix->row_stride_bytes);
    }
    runs_[count_] = {};
  }

  /// Only a strip's scales and zero points.
  OCTOMOE_INLINE explicit Runs(const Strip& strip) {
    add_scales(strip);
    runs_[count_] = {};
  }

  [[nodiscard]] OCTOMOE_INLINE Ahead start() const { return Ahead(runs_); }
  [[nodiscard]] OCTOMOE_INLINE int lines() const { return lines_; }

 private:
  OCTOMOE_INLINE void add_rows(const void* first, std::int64_t bytes, int rows,
                               std::int64_t stride_bytes) {
    if (stride_bytes <= bytes) {
      bytes += (rows - 1) * stride_bytes;
      rows = 1;
    }
    auto begin = reinterpret_cast<std::uintptr_t>(first);
    for (int row = 0; row < rows; ++row, begin += stride_bytes) {
      const auto lines = static_cast<int>((begin % kLineBytes + bytes - 1) / kLineBytes + 1);
      runs_[count_++] = {begin, lines};
      lines_ += lines;
    }
  }

  OCTOMOE_INLINE void add_scales(const Strip& strip) {
    const core::Scales& scales = strip.matrix->scales;
    if (scales.data == nullptr) return;
    const core::Zeros& zeros = strip.matrix->zeros;
    const std::int64_t size = core::size_bytes(scales.dtype);
    const int blocks = scales.col_block(strip.matrix->cols - 1) + 1;
    const int rows = scales.is_per_row() ? strip.rows : 1;
    add_rows(static_cast<const char*>(scales.data) +
                 scales.row_index(strip.expert, strip.first_row) * size,
             (scales.col_stride == 1 ? blocks : 1) * size, rows,
             scales.row_step * scales.row_stride * size);
    if (zeros.data == nullptr) return;
    add_rows(&strip.matrix->zero_byte(strip.expert, strip.first_row, 0),
             zeros.col_stride == 1 ? blocks : 1,
             zeros.packed ? core::ceil_div(rows * scales.row_step, 2) : rows,
             (zeros.packed ? 1 : scales.row_step) * zeros.row_stride);
  }

  Run runs_[3 * kBlockRows + 1];
  int count_ = 0;
  int lines_ = 0;
};

/// Calls visit(strip, next) for a tile's strips. The thread's very last is its own next.
template <class Visit>
OCTOMOE_INLINE void for_each_strip(const Tile& tile, Upcoming& upcoming, Visit visit) {
  for (int index = 0; index < tile.strips(); ++index) {
    const Strip strip = tile.strip(index);
    const Strip next = index + 1 < tile.strips() ? tile.strip(index + 1) : upcoming.tile().strip(0);
    visit(strip, next.rows > 0 ? next : strip);
  }
}

/// For a strip that is read kRows rows at a time: prefetches as many, some way further on.
template <int kRows, int kLeadBytes = 4096>
class RowsAhead {
 public:
  OCTOMOE_INLINE RowsAhead(const Strip& strip, const Strip& next, int row_bytes)
      : rows_(strip.rows),
        lead_(least(rows_, kRows * (1 + kLeadBytes / (kRows * row_bytes)))),
        stride_(strip.matrix->row_stride_bytes),
        next_stride_(next.matrix->row_stride_bytes),
        own_(reinterpret_cast<std::uintptr_t>(strip.row(0))),
        next_(reinterpret_cast<std::uintptr_t>(next.row(0))),
        // Address order is possible when the rows have no gaps.
        row_step_(stride_ == row_bytes ? kLineBytes : stride_),
        byte_step_(stride_ == row_bytes ? kRows : 1) {}

  /// Where to start beside the rows from `row`.
  [[nodiscard]] OCTOMOE_INLINE std::uintptr_t of(int row) const {
    row += lead_;
    return row < rows_ ? own_ + row * stride_ : next_ + (row - rows_) * next_stride_;
  }

  /// A line for each row, when they have been read up to `byte`.
  OCTOMOE_INLINE void fetch(std::uintptr_t start, int byte) const {
    for (int r = 0; r < kRows; ++r) prefetch(start + r * row_step_ + byte * byte_step_);
  }

 private:
  int rows_;
  int lead_;
  std::int64_t stride_;
  std::int64_t next_stride_;
  std::uintptr_t own_;
  std::uintptr_t next_;
  std::int64_t row_step_;
  std::int64_t byte_step_;
};

}  // namespace octomoe::cpu
