// Filling the ring. Every thread copies its share of each stage, a ring ahead of the products and
// on into the block's next items. Nothing here waits for memory: an item's slots are loaded while
// the one before it is fetched.
#pragma once

#include "cuda/general/staged/scales.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/ptxas.cuh"

namespace octomoe::cuda::general::staged {

template <class Step>
class Fetcher {
  static constexpr int kWeightPassRows = kThreads / kWeightWords;
  static constexpr int kRowLanes = Step::kRowWords < 8 ? Step::kRowWords : 8;
  static constexpr int kRowLines = Step::kRowWords / kRowLanes;
  static constexpr int kWeightPasses = kHalfRows / kWeightPassRows;
  static constexpr int kPassRows = kThreads / kRowLanes;
  static constexpr int kPasses = Step::kMostRows / kPassRows;
  static constexpr unsigned kNoRow = ~0U;

 public:
  __device__ __forceinline__ Fetcher(const Params& params, SlotLists& lists, int items)
      : params_(params),
        lists_(lists),
        items_(items),
        weight_target_(kept(
            word_offset<Step, kWeightWords>(thread() / kWeightWords, thread() % kWeightWords))),
        row_target_(kept(kWeightBytes + word_offset<Step, Step::kRowWords>(thread() / kRowLanes,
                                                                           thread() % kRowLanes))) {
    look_up(blockIdx.x);
  }

  /// The block's item number `count`, whose tile start_item() has left in L1.
  __device__ __forceinline__ Item item(int count) const {
    return {params_, index_of(count),
            params_.tiles.tiles[params_.columns.quotient(index_of(count))]};
  }

  /// Moves on to the block's next item. Past the last, fetch() reads nothing.
  __device__ __forceinline__ void start_item() {
    const int index = index_of(count_);
    const bool exists = index < items_;
    const Item item(params_, index, next_tile_);
    const int word = thread() % kWeightWords;
    const int first = item.weight_row(params_, thread() / kWeightWords);
    cols_left_ = exists ? params_.halves[0].cols - word * Step::kWordCols : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + rows_on(params_, 2 * half);
      weights_[half] = params_.halves[half].row(item.tile.expert(), row) + word * 16;
      rows_left_[half] = params_.halves[half].rows - row;
    }
    const int slot = exists && own_row() < params_.tile_rows ? next_slot_ : -1;
    if (own_row() < kTileRows) lists_[count_ % kSlotLists][own_row()] = slot;
    const unsigned row_words = static_cast<unsigned>(params_.source.row_stride / 8);
    const unsigned start = slot < 0 ? kNoRow : params_.slots_per_row.quotient(slot) * row_words;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      row_starts_[pass] = __shfl_sync(kAllLanes, start, pass, kRowLanes);
    rows_ = static_cast<const uint4*>(params_.source.data) + thread() % kRowLanes;
    prefetch_terms(item);
    look_up(index_of(++count_));
  }

  /// A thread's copies for one stage.
  static constexpr int kCopies = 2 * kWeightPasses + kPasses * kRowLines;

  /// Starts copies `first` to `end` of the item's next step, which make one group of cp.async. It
  /// has no branch, so that it can run among the products.
  __device__ __forceinline__ void fetch(std::uint32_t stage, int first, int end) {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      if (copy < first || copy >= end) continue;
      if (copy < 2 * kWeightPasses) {
        fetch_weights(stage, copy / kWeightPasses, copy % kWeightPasses);
      } else {
        fetch_row(stage, (copy - 2 * kWeightPasses) / kRowLines, copy % kRowLines);
      }
      if (copy + 1 < kCopies) continue;
      cp_async_commit();
      for (const std::uint8_t*& next : weights_) next += kWeightWords * 16;
      rows_ += Step::kRowWords;
      cols_left_ -= Step::kCols;
    }
  }

 private:
  /// Zeros fill up the tile, since stale floats might be NaN. Without the prefetch, 64 bytes of
  /// each row at a time took a third longer to stream on an H200.
  __device__ __forceinline__ void fetch_weights(std::uint32_t stage, int half, int pass) {
    const unsigned rows = pass * (params_.gated ? 1 : 2) * kWeightPassRows;
    // Or each pass keeps a pointer and a predicate of its own.
    if (pass == 0) asm volatile("" : "+l"(weights_[half]), "+r"(rows_left_[half]));
    cp_async_16_prefetch<256>(
        stage + weight_target_ + half * kWeightBytes / 2 + pass * kThreads * 16,
        weights_[half] +
            std::uint64_t{rows} * static_cast<unsigned>(params_.halves[half].row_stride_bytes),
        cols_left_ > 0 && static_cast<int>(rows) < rows_left_[half]);
  }

  /// Rows without a slot keep stale bytes, which reach only their own unused sums.
  __device__ __forceinline__ void fetch_row(std::uint32_t stage, int pass, int line) {
    if (pass == 0 && line == 0) pin(row_starts_);  // Or each becomes two registers of bytes.
    cp_async_16_if(row_starts_[pass] != kNoRow,
                   stage + (row_target_ ^ word_offset<Step, Step::kRowWords>(0, 8 * line)) +
                       pass * kPassRows * Step::kRowWords * 16,
                   rows_ + row_starts_[pass] + 8 * line);
  }

  __device__ __forceinline__ static int index_of(int count) {
    return blockIdx.x + count * gridDim.x;
  }

  /// Of the lanes that copy a row together, the ith looks up their row of pass i.
  __device__ __forceinline__ static int own_row() {
    return thread() % kRowLanes * kPassRows + thread() / kRowLanes;
  }

  __device__ __forceinline__ void look_up(int index) {
    const int tile = params_.columns.quotient(min(index, items_ - 1));
    next_tile_ = params_.tiles.tiles[tile];
    next_slot_ = params_.order[tile * params_.tile_rows + min(own_row(), params_.tile_rows - 1)];
  }

  /// Brings a weight row's scales, zero points and bias into L2. They are loaded too late for
  /// memory.
  __device__ __forceinline__ void prefetch_terms(const Item& item) const {
    constexpr int kApartCols = 1024;  // The densest published scales have 64 bytes for these.
    const int half = warp_index() / (kWarps / 2);
    const core::Matrix& matrix = params_.halves[half];
    const int expert = item.tile.expert();
    const int row = item.weight_row(params_, thread() % kHalfRows) + half * rows_on(params_, 2);
    if (matrix.bias) prefetch_line(matrix.bias.address(expert, min(row, matrix.rows - 1)));
    if (!Step::Codes::kScaled) return;
    const ScaleRow<typename Step::Codes> start(matrix, expert, row);
    const core::Matrix& either = params_.halves[0];
    const unsigned bytes =
        core::size_bytes(Codec<typename Step::Codes>::scale_type(either.scales.dtype));
#pragma unroll 1
    for (int col = 0; col < either.cols; col += kApartCols) {
      const unsigned block = either.scales.col_block(col);
      prefetch_line(
          static_cast<const std::uint8_t*>(matrix.scales.data) +
          std::uint64_t{start.scales + block * static_cast<unsigned>(either.scales.col_stride)} *
              bytes);
      if (Step::kZeros)
        prefetch_line(matrix.zeros.data +
                      (start.zeros + block * static_cast<unsigned>(either.zeros.col_stride)));
    }
  }

  const Params& params_;
  SlotLists& lists_;
  int items_;
  std::uint32_t weight_target_;  ///< In a stage.
  std::uint32_t row_target_;
  unsigned count_ = 0;  ///< Of the items that have been started.
  SortedTile next_tile_{};
  int next_slot_ = -1;
  const std::uint8_t* weights_[2] = {};
  int rows_left_[2] = {};  ///< In the matrix, from the thread's first on.
  int cols_left_ = 0;
  const uint4* rows_ = nullptr;        ///< The thread's next word of the source's row 0.
  unsigned row_starts_[kPasses] = {};  ///< In words.
};

}  // namespace octomoe::cuda::general::staged
