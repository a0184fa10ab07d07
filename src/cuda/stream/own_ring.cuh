// The ring of a math warp that loads its four-bit weights itself. It refills a stage as soon as it
// has read it, so its fetching runs a ring ahead, through the same jobs. One warp needs no
// barriers: a stage is a group of cp.async.
//
// Sixteen lanes copy each set: eight to a row of codes, and two to a row's scales.
#pragma once

#include "cuda/stream/four_bit_weights.cuh"
#include "cuda/stream/groups.cuh"
#include "cuda/stream/ring.cuh"

namespace octomoe::cuda::stream {

inline constexpr int kMaxOwnDepth = 3;

/// A place in a warp's sequence of stages, and how to fetch the one there. `Jobs` is as for
/// LoaderWarp.
template <class Weights, class Jobs>
class Fetcher {
  using F = Weights::Codes;

 public:
  /// `source` is that of the lane's set, and `either` the same in all lanes.
  __device__ __forceinline__ Fetcher(const Stream& stream, const Groups& groups, Source source,
                                     Source either, Jobs jobs)
      : stream_(&stream),
        groups_(&groups),
        source_(source),
        either_(either),
        jobs_(jobs),
        lane_(kept(lane_index())),
        first_col_(first_col(stream)),
        col_(first_col_) {
    if (!jobs_.done()) start_job();
  }

  __device__ __forceinline__ bool done() const { return jobs_.done(); }

  __device__ __forceinline__ void fetch_weights(Stage stage) const {
    if (static_cast<int>(col_ + lane_ % 8 * 32) < either_.matrix.cols) {
      const std::uint8_t* source = codes_ + col_ / 2;
      std::uint32_t target = shared_address(stage.codes) +
                             Weights::place(lane_ / 16 * kSetOutputs + lane_ / 8 % 2, lane_ % 8);
      asm("" : "+l"(source));  // Or each address takes another addition.
#pragma unroll
      for (int row = 0; row < kSetOutputs; row += 2, source += two_rows_)
        cp_async_16(target + row * kLineBytes, source);
    }
    const unsigned step = col_ / kStageCols * kStageSteps;
    if (static_cast<int>(col_ + kStageCols) > whole_cols_) [[unlikely]]
      return fetch_scales_with_care(step, stage);
    const std::uint32_t target =
        shared_address(stage.scales) + lane_ / 2 * kMaxRoomBytes + lane_ % 2 * kRunWordBytes;
    cp_async_8(target, scales_ + run_start<F>(either_.runs.scales, step));
    if (Weights::kZeros)
      cp_async_8(target + kRoomsBytes, zeros_ + run_start<F>(either_.runs.zeros, step));
  }

  __device__ __forceinline__ void fetch_rows(Stage stage) const {
    const bool exists = static_cast<int>(col_ + lane_ * 8) < stream_->cols;
    const auto fetch = [&](int column, const std::uint16_t* row) {
      cp_async_16_zfill(shared_address(stage.rows) + row_offset(column, lane_), row + col_, exists);
    };
    fetch(0, first_row_);
#pragma unroll 1
    for (int column = 1; column < columns_; ++column)
      fetch(column, row_of(groups_->members[jobs_.group()].slot[column]));
  }

  __device__ __forceinline__ void advance() {
    col_ += stream_->team_cols();
    if (static_cast<int>(col_) < stream_->cols) return;
    col_ = first_col_;
    jobs_.next();
    if (!jobs_.done()) start_job();
  }

 private:
  __device__ __forceinline__ unsigned expert() const { return groups_->expert[jobs_.group()]; }
  __device__ __forceinline__ unsigned set_row() const {
    return min(jobs_.first_row(lane_ / 16), either_.matrix.rows - kSetOutputs);
  }
  __device__ __forceinline__ unsigned scale_row() const {
    return set_row() + lane_ / 2 % kSetOutputs;
  }

  __device__ __forceinline__ const std::uint16_t* row_of(int slot) const {
    return stream_->activations +
           stream_->slots_per_row.quotient(slot) * stream_->activation_stride + lane_ * 8;
  }

  __device__ __forceinline__ void start_job() {
    const core::Matrix& matrix = source_.matrix;
    const auto row_bytes = static_cast<unsigned>(matrix.row_stride_bytes);
    two_rows_ = 2 * row_bytes;
    codes_ = matrix.data + expert() * matrix.expert_stride_bytes +
             std::uint64_t{set_row() + lane_ / 8 % 2} * row_bytes + lane_ % 8 * 16;
    whole_cols_ = find_word(source_.runs.scales, source_.runs.scale_plan, scales_);
    if (Weights::kZeros)
      whole_cols_ = min(whole_cols_, find_word(source_.runs.zeros, source_.runs.zero_plan, zeros_));
    whole_cols_ = __reduce_min_sync(kAllLanes, whole_cols_);
    const GroupSlots& members = groups_->members[jobs_.group()];
    first_row_ = row_of(members.slot[0]);
    columns_ = __popc(__ballot_sync(kAllLanes, members.slot[lane_ % kMaxGroupSlots] >= 0)) / 4;
  }

  /// Points `word` at the lane's in its row, and returns up to which column whole words may be
  /// copied. If a room has one word, both lanes copy that.
  __device__ __forceinline__ int find_word(const Runs& runs, const RunPlan& plan,
                                           const std::uint8_t*& word) const {
    const unsigned offset = runs.offset(expert(), scale_row());
    word = runs.data +
           ((offset & -kRunWordBytes) + (lane_ * kRunWordBytes & plan.room - 1 & kRunWordBytes));
    return static_cast<int>(offset) <= plan.whole_offset ? plan.whole_cols : 0;
  }

  __device__ __forceinline__ void fetch_scales_with_care(unsigned step, Stage stage) const {
    const SourceRuns& runs = unhoisted(source_.runs, step);
    std::uint8_t* room = stage.scales + lane_ / 2 * kMaxRoomBytes;
    const auto copy = [&](const Runs& own, const RunPlan& plan, std::uint8_t* target) {
#pragma unroll 1
      for (unsigned done = 0; done < plan.room; done += 2 * kRunWordBytes) {
        const unsigned word = done + lane_ % 2 * kRunWordBytes;
        copy_run_word(own, shared_address(target) + word, own.offset(expert(), scale_row()),
                      run_start<F>(own, step) + word);
      }
    };
    if (!either_.runs.gathered) {
      copy(runs.scales, runs.scale_plan, room);
      if (Weights::kZeros) copy(runs.zeros, runs.zero_plan, room + kRoomsBytes);
      return;
    }
#pragma unroll 1
    for (int done = 0; done < 4 * kStageSteps; done += 2) {
      const int index = done + lane_ % 2;
      gather_scale<F, Weights::kZeros>(unhoisted(source_.matrix, index), either_.runs, expert(),
                                       scale_row(), step, index, room, room + kRoomsBytes);
    }
  }

  const Stream* stream_;
  const Groups* groups_;
  Source source_;
  Source either_;
  Jobs jobs_;
  unsigned lane_;
  unsigned first_col_;
  unsigned col_;
  const std::uint8_t* codes_ = nullptr;
  unsigned two_rows_ = 0;  ///< In bytes.
  const std::uint8_t* scales_ = nullptr;
  const std::uint8_t* zeros_ = nullptr;
  int whole_cols_ = 0;
  const std::uint16_t* first_row_ = nullptr;  ///< Of the activations.
  int columns_ = 0;
};

/// A math warp takes its stages from this as from a Cursor.
template <class Weights, class Jobs>
class OwnRing {
 public:
  /// It starts fetching a ring of stages. With `has_weights`, fetch_early() has fetched their
  /// weights.
  __device__ __forceinline__ OwnRing(const Stream& stream, const Rings& rings,
                                     const Fetcher<Weights, Jobs>& fetcher, bool has_weights)
      : depth_(stream.depth), cursor_(stream, rings), fetcher_(fetcher) {
#pragma unroll 1
    for (int i = 0; i < depth_; ++i, cursor_.advance()) refill(!has_weights);
  }

  __device__ __forceinline__ static void fetch_early(const Stream& stream, const Rings& rings,
                                                     Fetcher<Weights, Jobs> fetcher) {
    Cursor<Weights> cursor(stream, rings);
#pragma unroll 1
    for (int i = 0; i < stream.depth && !fetcher.done(); ++i, cursor.advance(), fetcher.advance())
      fetcher.fetch_weights(cursor.stage());
  }

  __device__ __forceinline__ Stage stage() const { return cursor_.stage(); }

  __device__ __forceinline__ void wait() const {
    static_assert(kMaxOwnDepth == 3);
    depth_ == 2 ? cp_async_wait<1>() : cp_async_wait<2>();
    __syncwarp();  // For the other lanes' copies.
  }

  __device__ __forceinline__ void release() {
    __syncwarp();  // Every lane has read the stage.
    refill(true);
  }

  __device__ __forceinline__ void advance() { cursor_.advance(); }

 private:
  __device__ __forceinline__ void refill(bool weights) {
    if (!fetcher_.done()) {
      if (weights) fetcher_.fetch_weights(stage());
      fetcher_.fetch_rows(stage());
      fetcher_.advance();
    }
    cp_async_commit();
  }

  int depth_;
  Cursor<Weights> cursor_;
  Fetcher<Weights, Jobs> fetcher_;
};

}  // namespace octomoe::cuda::stream
