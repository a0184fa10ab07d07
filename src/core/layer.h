// The checked description of a layer's experts. Layouts end here: gate and up are two matrices,
// wherever their rows lie, and every kind of scale is a grid of blocks.
#pragma once

#include <cstdint>
#include <tuple>

#include "core/activation.h"
#include "core/divisor.h"
#include "core/element.h"
#include "core/formats/table.h"
#include "core/portable.h"
#include "octomoe/experts.h"

namespace octomoe::core {

inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 64;
inline constexpr int kMaxSize = 131072;
inline constexpr std::int64_t kMaxSlots = 0x7FFFFFFF;

/// The block size along an axis that has a single scale.
inline constexpr int kWholeAxis = 1 << 30;

struct Scales {
  const void* data = nullptr;      ///< Null for a format with no scale, which is then 1.
  std::int64_t expert_stride = 0;  ///< In elements.
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 0;
  Divisor block_rows = kWholeAxis;
  Divisor block_cols = kWholeAxis;
  int first_row = 0;  ///< Where the matrix's row 0 lies in the grid of blocks.
  int row_step = 1;   ///< 2 when gate and up are interleaved.
  int first_col = 0;
  DType dtype = DType::fp32;

  [[nodiscard]] OCTOMOE_INLINE int row_block(int row) const {
    return block_rows.quotient(first_row + row * row_step);
  }
  /// The index of the scale of a row's first column.
  [[nodiscard]] OCTOMOE_INLINE std::int64_t row_index(int expert, int row) const {
    return expert * expert_stride + row_block(row) * row_stride;
  }
  [[nodiscard]] OCTOMOE_INLINE int col_block(int col) const {
    return block_cols.quotient(first_col + col);
  }
  [[nodiscard]] OCTOMOE_INLINE std::int64_t index(int expert, int row, int col) const {
    return row_index(expert, row) + col_block(col) * col_stride;
  }
  [[nodiscard]] OCTOMOE_INLINE float at(int expert, int row, int col) const {
    return data != nullptr ? load_float(data, dtype, index(expert, row, col)) : 1.0F;
  }
  /// Whether no aligned run of `cols` columns crosses from one scale to another.
  [[nodiscard]] OCTOMOE_INLINE bool constant_over_cols(int cols) const {
    return block_cols == kWholeAxis || (block_cols % cols == 0 && first_col % cols == 0);
  }
  /// Whether each row has scales of its own, evenly spaced.
  [[nodiscard]] bool is_per_row() const { return block_rows == 1; }
  /// The same as constant_over_cols, for aligned runs of `rows` rows.
  [[nodiscard]] OCTOMOE_INLINE bool constant_over_rows(int rows) const {
    const int span = rows * row_step;
    return block_rows == kWholeAxis ||
           (block_rows % span == 0 && (first_row % span + span) % span < row_step);
  }
};

/// Zero points, on the grid of the scales.
struct Zeros {
  const std::uint8_t* data = nullptr;  ///< Null for the format's default.
  std::int64_t expert_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 0;
  int first_block = 0;  ///< The row of the grid at which Scales::data is.
  bool packed = false;  ///< Whether two rows of the grid share each byte, the even one low.
};

/// One projection of every local expert: [experts, rows, cols].
struct Matrix {
  const std::uint8_t* data = nullptr;
  std::int64_t expert_stride_bytes = 0;
  std::int64_t row_stride_bytes = 0;
  int rows = 0;
  int cols = 0;
  Format format = Format::fp8;
  Scales scales;
  Zeros zeros;
  Array bias;          ///< [experts, rows], or absent.
  Array global_scale;  ///< [experts], FP32, or absent. It multiplies the sums, before the bias.
  /// While gate and up are still one matrix, each may have a column of `global_scale`. Rows from
  /// this one on take the second. No matrix of a Layer has such rows.
  int second_half = kWholeAxis;

  [[nodiscard]] OCTOMOE_INLINE const std::uint8_t* row(int expert, int index) const {
    return data + expert * expert_stride_bytes + index * row_stride_bytes;
  }
  /// Whether every row starts at a multiple of `bytes`.
  [[nodiscard]] bool is_aligned(int bytes) const {
    const auto address = reinterpret_cast<std::intptr_t>(data);
    return (address | expert_stride_bytes | row_stride_bytes) % bytes == 0;
  }
  /// Whether the two take the same steps along a row, in scales of one type and in zero points.
  [[nodiscard]] bool is_scaled_like(const Matrix& other) const {
    const auto layout = [](const Matrix& of) {
      return std::tuple(of.format, of.scales.dtype, int{of.scales.block_cols}, of.scales.first_col,
                        of.scales.col_stride, of.zeros.data == nullptr, of.zeros.col_stride,
                        of.zeros.packed);
    };
    return layout(*this) == layout(other);
  }
  /// Whether an int reaches any of the scales and zero points from their first.
  [[nodiscard]] bool has_near_scales(int experts) const {
    const std::int64_t last_scale = scales.index(experts - 1, rows - 1, cols - 1);
    return (last_scale | zero_index(experts - 1, rows - 1, cols - 1)) >> 31 == 0;
  }
  [[nodiscard]] OCTOMOE_INLINE std::int64_t zero_index(int expert, int index, int col) const {
    const int block = (zeros.first_block + scales.row_block(index)) >> (zeros.packed ? 1 : 0);
    return expert * zeros.expert_stride + block * zeros.row_stride +
           scales.col_block(col) * zeros.col_stride;
  }
  [[nodiscard]] OCTOMOE_INLINE const std::uint8_t& zero_byte(int expert, int index, int col) const {
    return zeros.data[zero_index(expert, index, col)];
  }
  /// Where a row's zero points lie in their bytes.
  [[nodiscard]] OCTOMOE_INLINE unsigned zero_shift(int index) const {
    return zeros.packed ? (zeros.first_block + scales.row_block(index)) % 2 * 4 : 0;
  }
  [[nodiscard]] OCTOMOE_INLINE unsigned zero_mask() const {
    return zeros.packed ? 15 : format == Format::int4 ? 127 : 255;
  }
  /// `F` is the format's type.
  template <class F>
  [[nodiscard]] OCTOMOE_INLINE float zero(int expert, int index, int col) const {
    if (F::kZero == 0 || zeros.data == nullptr) return F::kZero;
    return static_cast<float>(zero_byte(expert, index, col) >> zero_shift(index) & zero_mask());
  }
  /// Less its zero point, but not yet scaled.
  [[nodiscard]] OCTOMOE_INLINE float code(int expert, int index, int col) const {
    return visit_format(format, [&]<class F>(F) {
      return F::decode(row(expert, index), col) - zero<F>(expert, index, col);
    });
  }
  [[nodiscard]] OCTOMOE_INLINE float value(int expert, int index, int col) const {
    return code(expert, index, col) * scales.at(expert, index, col) *
           global_scale_at(expert, index);
  }
  [[nodiscard]] OCTOMOE_INLINE float global_scale_at(int expert, int index = 0) const {
    if (!global_scale) return 1;
    const int half = index >= second_half ? 1 : 0;
    return static_cast<const float*>(global_scale.data)[global_scale.index(expert, half)];
  }
  [[nodiscard]] OCTOMOE_INLINE float bias_at(int expert, int index) const {
    return bias ? bias.at(expert, index) : 0.0F;
  }
};

/// Which of the model's experts this rank holds.
struct Subset {
  Array map;  ///< [total] global id to local; when absent, the ids from `first` on are held.
  std::int64_t first = 0;
  std::int64_t total = 0;  ///< Over all ranks. Without a map it is only a planning hint.
  int count = 0;

  /// The local index of global expert `id`, or -1. Any value is safe, in `id` and in the map.
  [[nodiscard]] OCTOMOE_INLINE int local(std::int64_t id) const {
    if (id < 0 || (map && id >= total)) return -1;
    const std::int64_t index = map ? map.int_at(id) : id - first;
    return index >= 0 && index < count ? static_cast<int>(index) : -1;
  }
};

struct Layer {
  Matrix gate;  ///< [experts, intermediate, hidden].
  Matrix up;    ///< The same shape. When ungated, a copy of `gate` that must not count.
  Matrix down;  ///< [experts, hidden, intermediate].
  LayerActivation activation;
  Subset subset;
  Device device;
  Precision precision = Precision::automatic;
  int max_sms = 0;  ///< 0 is no limit.
  bool batch_invariant = false;

  [[nodiscard]] OCTOMOE_INLINE int experts() const { return subset.count; }
  [[nodiscard]] OCTOMOE_INLINE int hidden() const { return down.rows; }
  [[nodiscard]] OCTOMOE_INLINE int intermediate() const { return down.cols; }
  /// With a8, h is quantised in the blocks of down's scales. In a shard, this many columns of the
  /// first block belong to the shard before.
  [[nodiscard]] int h_lead() const {
    const Scales& scales = down.scales;
    const bool follows = scales.block_cols % kActivationBlock == 0 && scales.first_col % 16 == 0;
    return follows ? scales.first_col % kActivationBlock : 0;
  }
  /// Whether x of this type is quantised before the first GEMM.
  [[nodiscard]] bool rounds(DType x) const {
    return precision == Precision::a8 && (down.format != Format::fp8 || x != DType::fp8);
  }
  [[nodiscard]] bool has_only(Format format) const {
    return gate.format == format && up.format == format && down.format == format;
  }
};

}  // namespace octomoe::core
