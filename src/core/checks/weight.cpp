#include "core/checks/weight.h"

#include <array>

#include "core/checks/argument.h"

namespace octomoe::core {
namespace {

struct FormatRow {
  const char* name;
  DType dtype;
  bool built;
};

/// Indexed by Format. The first row with a dtype is the format inferred from it.
constexpr std::array<FormatRow, 8> kFormats = {{{"bf16", DType::bf16, false},
                                                {"fp16", DType::fp16, false},
                                                {"fp32", DType::fp32, false},
                                                {"fp8", DType::fp8, true},
                                                {"int8", DType::int8, false},
                                                {"uint8", DType::uint8, false},
                                                {"int4", DType::uint8, false},
                                                {"mxfp4", DType::uint8, false}}};

Format check_format(const char* call, const char* owner, const Weight& weight) {
  std::size_t index = 0;
  if (weight.format) {
    index = in_range(call, "format", static_cast<int>(*weight.format), 0, kFormats.size() - 1);
  } else {
    while (kFormats[index].dtype != weight.data.dtype) ++index;
  }
  const FormatRow& row = kFormats[index];
  if (!row.built) {
    refuse(call, owner, "format \"", row.name, "\"",
           weight.format ? "" : join(" (inferred from ", owner, "data's dtype)"),
           " is not built yet; expected \"fp8\". octomoe.quantize converts float weights to it.");
  }
  const Argument matching(call, owner, "data", weight.data, {row.dtype});
  return static_cast<Format>(index);
}

/// Per tensor, per half or per channel.
void describe_unblocked(const Argument& scale, CheckedWeight& weight) {
  const int rows = weight.matrix.rows;
  int rank = scale->rank;
  while (rank > 1 && scale->shape[rank - 1] == 1) --rank;
  const std::int64_t per_expert = rank == 2 ? scale->shape[1] : 1;
  weight.scale_per_half = per_expert == 2 && rows != 2 && rows % 2 == 0;
  if (rank < 1 || rank > 2 || scale->shape[0] != weight.experts ||
      (per_expert != 1 && per_expert != rows && !weight.scale_per_half)) {
    scale.fail_shape("without block it must be ", text({weight.experts}), " (per tensor), ",
                     text({weight.experts, 2}), " (gate and up) or ", text({weight.experts, rows}),
                     " (per channel).",
                     scale->rank == 3 ? " For block scales, pass block=(rows, columns)." : "");
  }
  if (per_expert > 1) {
    weight.matrix.scales.row_stride = scale->stride[1];
    weight.matrix.scales.block_rows = static_cast<int>(rows / per_expert);
  }
}

void describe_blocked(const Argument& scale, Extent block, Extent offset, CheckedWeight& weight) {
  Matrix& matrix = weight.matrix;
  const std::int64_t row_blocks = ceil_div(offset[0] + matrix.rows, block[0]);
  const std::int64_t col_blocks = ceil_div(offset[1] + matrix.cols, block[1]);
  if (!scale.has_shape({weight.experts, row_blocks, col_blocks})) {
    const std::int64_t half_blocks = ceil_div(offset[0] + matrix.rows / 2, block[0]);
    const char* advice = "";
    if (scale.has_shape({weight.experts, col_blocks, row_blocks})) {
      advice = " The last two axes look swapped; try scale.transpose(1, 2).";
    } else if (scale.has_shape({weight.experts, 2 * half_blocks, col_blocks})) {
      advice =
          " Each half of the rows looks blocked alone; pass gate_up as a pair (gate, up) of "
          "separate Weights.";
    }
    scale.fail_shape("weights of shape ", text({weight.experts, matrix.rows, matrix.cols}),
                     " need ", text({weight.experts, row_blocks, col_blocks}), " (one scale per ",
                     block[0], "x", block[1], " block).", advice);
  }
  if (row_blocks > 1) {
    matrix.scales.row_stride = scale->stride[1];
    matrix.scales.block_rows = static_cast<int>(block[0]);
    matrix.scales.first_row = static_cast<int>(offset[0]);
  }
  if (col_blocks > 1) {
    matrix.scales.col_stride = scale->stride[2];
    matrix.scales.block_cols = static_cast<int>(block[1]);
    matrix.scales.first_col = static_cast<int>(offset[1]);
  }
}

void check_blocking(const char* call, const char* owner, const Weight& weight) {
  const Extent block = weight.block.value_or(Extent{1, 1});
  for (const int axis : {0, 1}) {
    if (block[axis] < 1 || block[axis] > std::int64_t{2} * kMaxSize) {
      refuse(call, owner, "block is ", text({block[0], block[1]}),
             ", but each size must be from 1 to ", 2 * kMaxSize, ".");
    }
    if (weight.offset[axis] < 0 || weight.offset[axis] >= block[axis]) {
      refuse(call, owner, "offset is ", text({weight.offset[0], weight.offset[1]}), ", but must ",
             weight.block ? "lie inside one block of " + text({block[0], block[1]})
                          : "be [0, 0] without block",
             ".");
    }
  }
}

}  // namespace

CheckedWeight check_weight(const char* call, const char* owner, const Weight& weight) {
  const Argument data(
      call, owner, "data", weight.data,
      {DType::fp8, DType::bf16, DType::fp16, DType::fp32, DType::int8, DType::uint8});
  const Format format = check_format(call, owner, weight);
  if (data->rank != 3) {
    data.fail_shape("must be [experts, rows, cols]. Stack separate experts once, at loading.");
  }
  if (data.elements() == 0 || data->shape[0] > kMaxExperts ||
      data->shape[1] > std::int64_t{2} * kMaxSize || data->shape[2] > kMaxSize) {
    data.fail_shape("must have 1 to ", kMaxExperts, " experts and sizes of 1 to ", kMaxSize, ".");
  }
  data.with_unit_last_stride();
  if (weight.zero) refuse(call, owner, "zero was given, but fp8 weights have no zero point.");
  if (!weight.scale) {
    refuse(call, owner,
           "scale is missing, but fp8 weights need one: per tensor, channel or block.");
  }
  check_blocking(call, owner, weight);

  CheckedWeight checked;
  checked.experts = static_cast<int>(data->shape[0]);
  checked.device = data->device;
  Matrix& matrix = checked.matrix;
  matrix.data = static_cast<const std::uint8_t*>(data->data);
  matrix.rows = static_cast<int>(data->shape[1]);
  matrix.cols = static_cast<int>(data->shape[2]);
  // An axis of size 1 may have any stride, which must not look like a misalignment.
  matrix.expert_stride_bytes = checked.experts > 1 ? data->stride[0] : 0;
  matrix.row_stride_bytes = matrix.rows > 1 ? data->stride[1] : 0;
  matrix.format = format;

  const Argument scale(call, owner, "scale", *weight.scale, kScaleTypes);
  scale.on(checked.device, "data");
  matrix.scales.data = scale->data;
  matrix.scales.dtype = scale_type(scale->dtype);
  matrix.scales.expert_stride = scale->stride[0];
  if (weight.block) {
    describe_blocked(scale, *weight.block, weight.offset, checked);
  } else {
    describe_unblocked(scale, checked);
  }

  if (weight.bias) {
    matrix.bias = Argument(call, owner, "bias", *weight.bias, kValueTypes)
                      .on(checked.device, "data")
                      .shaped({checked.experts, matrix.rows}, "[experts, rows]")
                      .rows();
  }
  return checked;
}

}  // namespace octomoe::core
