// The steps of a layer in one arithmetic of one instruction set. They take pointers and sizes, and
// leave memory and threads to the caller.
#pragma once

#include <cstdint>

#include "core/batch.h"
#include "core/layer.h"

namespace octomoe::cpu {

/// Activations are held in words: one FP32 value, two of BF16, or four INT8 codes.
using Word = std::uint32_t;

inline constexpr int kLineBytes = 64;
inline constexpr int kLineWords = 16;
inline constexpr int kStripRows = 16;
inline constexpr int kBlockRows = 2 * kStripRows;
inline constexpr int kMaxTileRows = 512;
inline constexpr int kMaxTileInputs = 160;

/// The fewest columns to a scale with which the BF16 kernels decode a matrix in registers.
OCTOMOE_INLINE int least_streamed_block(const core::Matrix& matrix) {
  if (core::facts_of(matrix.format).bits != 4) return 128;
  return matrix.zeros.data != nullptr ? 32 : 16;
}

/// Up to kStripRows rows of one expert's matrix. There may be none.
struct Strip {
  const core::Matrix* matrix;
  int expert;
  int first_row;
  int rows;

  [[nodiscard]] OCTOMOE_INLINE const std::uint8_t* row(int index) const {
    return matrix->row(expert, first_row + index);
  }
};

/// Rows of one expert's matrix, as strips. With a partner, the two matrices' strips alternate.
struct Tile {
  const core::Matrix* matrix = nullptr;
  const core::Matrix* partner = nullptr;
  int expert = 0;
  int first_row = 0;
  int rows = 0;

  [[nodiscard]] OCTOMOE_INLINE int strips() const {
    return core::ceil_div(rows, kStripRows) * (partner != nullptr ? 2 : 1);
  }
  [[nodiscard]] OCTOMOE_INLINE Strip strip(int index) const {
    const bool paired = partner != nullptr;
    const int before = (paired ? index / 2 : index) * kStripRows;
    const int left = rows > before ? rows - before : 0;
    return {paired && index % 2 == 1 ? partner : matrix, expert, first_row + before,
            left < kStripRows ? left : kStripRows};
  }
};

/// The activations of up to kMaxTileInputs slots.
///
/// In lanes, they lie in bundles of as many inputs as a vector has lanes. A bundle is
/// [word][input], with no gaps even if it is the last and has fewer inputs.
struct Inputs {
  Word* data = nullptr;  ///< [count, row_words], or the same memory in lanes.
  int row_words = 0;
  int count = 0;
  bool in_lanes = false;
  bool keep_fp32 = false;  ///< The call's x is FP32, so integers must keep all of its bits.
};

/// Tells a product, as late as possible, whose weights to prefetch for the thread's next.
class Upcoming {
 public:
  /// It has no rows if there is none. Each product asks once.
  virtual Tile tile() = 0;

 protected:
  Upcoming() = default;
  Upcoming(const Upcoming&) = default;
  Upcoming& operator=(const Upcoming&) = default;
  ~Upcoming() = default;
};

/// Rows that are an odd number of lines apart stay out of each other's cache sets.
inline constexpr int kSumStride = kMaxTileRows + kLineWords;
inline constexpr int kPanelWords = 256;
inline constexpr int kPanelStride = kPanelWords + kLineWords;
inline constexpr int kArrangedWords = kMaxTileInputs * 512;

/// One thread's own. What a tile uses of it stays in L2, and a panel in L1.
struct alignas(kLineBytes) Scratch {
  float sums[kMaxTileInputs * kSumStride];  ///< [input][strip][row].
  Word panel[kBlockRows * kPanelStride];    ///< Decoded weights.
  Word arranged[kArrangedWords + kLineWords];
};

struct Engine {
  const char* name;  ///< What `explain` reports.
  int block_words;   ///< For kActivationBlock columns.
  int most_dotted;   ///< More inputs than this go in lanes,
  /// unless every matrix of the layer streams as many.
  int (*most_streamed)(const core::Matrix& matrix, bool keep_fp32);

  /// A thread calls these before its first product and after its last.
  void (*enter)();
  void (*leave)();

  /// Converts row 0 of `x`.
  void (*stage)(const core::Layer& layer, const core::Rows& x, Word* row);
  /// Fills scratch.sums. `rows` has each input's row, and is not used if inputs.data is in lanes.
  void (*multiply)(const Tile& tile, const Inputs& inputs, const Word* const* rows,
                   Upcoming& upcoming, Scratch& scratch);
  /// The same for any number of inputs in rows, with bits that do not depend on that number. If it
  /// is null, a batch-invariant layer has even one input in lanes.
  decltype(multiply) stream_invariantly = nullptr;
  /// Turns the sums of a tile of gate and up into those columns of `h`. It needs no matrix.
  void (*activate)(const core::Layer& layer, const Tile& tile, const float* sums,
                   const core::SlotFactors* factors, const Inputs& h);
  /// Gives the sums of a tile of down their global scale, bias and weights. They are then added to
  /// `totals`, one for each input, or stay where they are if that is null.
  void (*weigh)(const Tile& tile, float* sums, int count, const core::SlotFactors* factors,
                float* const* totals);
  /// Writes columns from `first` of a row of the output.
  void (*store)(const core::Batch& batch, int row, int first, int count, const float* sums,
                bool with_add);

  /// Spins on independent multiply-adds, and returns how many operations that was.
  double (*spin)();
};

}  // namespace octomoe::cpu
