#include "core/checks/weight.h"

#include "core/checks/argument.h"

namespace octomoe::core {
namespace {

constexpr DTypes kE8m0Types = {DType::e8m0, DType::uint8};

/// The first format that is stored as a dtype is the one inferred from it.
Format check_format(const char* call, const char* owner, const Weight& weight) {
  int index = 0;
  if (weight.format) {
    index = in_range(call, "format", static_cast<int>(*weight.format), 0, kFormatNames.size() - 1);
  } else {
    while (facts_of(static_cast<Format>(index)).storage != weight.data.dtype) ++index;
  }
  const auto format = static_cast<Format>(index);
  const Argument matching(call, owner, "data", weight.data, {facts_of(format).storage});
  return format;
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
    } else if (matrix.format == Format::uint8 &&
               scale.has_shape({weight.experts, row_blocks,
                                ceil_div(offset[1] + std::int64_t{2} * matrix.cols, block[1])})) {
      advice = R"( If each byte holds two codes, pass format="int4", "mxfp4" or "nvfp4".)";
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

/// `block`, or the one that the format implies.
std::optional<Extent> block_of(const char* call, const char* owner, const Weight& weight,
                               Format format) {
  const Extent implied = {1, facts_of(format).block_cols};
  if (implied[1] == 0) return weight.block;
  if (weight.block && weight.block != implied) {
    refuse(call, join(owner, "block"), "is ", text({(*weight.block)[0], (*weight.block)[1]}),
           ", but for ", name_of(format), " it must be [1, ", implied[1], "], or be left out.");
  }
  return implied;
}

void check_blocking(const char* call, const char* owner, const Weight& weight, Format format) {
  const std::optional<Extent> given = block_of(call, owner, weight, format);
  const Extent block = given.value_or(Extent{1, 1});
  for (const int axis : {0, 1}) {
    if (block[axis] < 1 || block[axis] > std::int64_t{2} * kMaxSize) {
      refuse(call, join(owner, "block"), "is ", text({block[0], block[1]}),
             ", but each size must be from 1 to ", 2 * kMaxSize, ".");
    }
    if (weight.offset[axis] < 0 || weight.offset[axis] >= block[axis]) {
      refuse(call, join(owner, "offset"), "is ", text({weight.offset[0], weight.offset[1]}),
             ", but must ",
             given ? "lie inside one block of " + text({block[0], block[1]})
                   : "be [0, 0] without block",
             ".");
    }
  }
  if (given && facts_of(format).bits == 4 && (block[1] | weight.offset[1]) % 2 != 0) {
    refuse(call, join(owner, "block"), "has ", block[1], " columns and offset ", weight.offset[1],
           ", but both must be even, since two ", name_of(format), " codes share a byte.");
  }
}

/// One for each scale, or for INT4 with a scale for each row, two rows to a byte.
Zeros check_zeros(const Argument& zero, const Tensor& scale, const Matrix& matrix) {
  const auto size = [](const Tensor& tensor, int axis) {
    return axis < tensor.rank ? tensor.shape[axis] : 1;
  };
  const auto stride = [&](int axis) { return size(*zero, axis) > 1 ? zero->stride[axis] : 0; };
  const std::int64_t experts = size(scale, 0);
  const std::int64_t rows = size(scale, 1);
  const std::int64_t cols = size(scale, 2);
  const auto has_rows = [&](std::int64_t count) {
    return size(*zero, 0) == experts && size(*zero, 1) == count && size(*zero, 2) == cols &&
           zero.elements() == experts * count * cols;
  };
  const bool packs = matrix.format == Format::int4 && rows == matrix.rows && rows % 2 == 0;
  if (!has_rows(rows) && !(packs && has_rows(rows / 2))) {
    zero.fail_shape(
        "must be ", text({experts, rows, cols}), ", one for each scale",
        packs ? ", or " + text({experts, rows / 2, cols}) + ", two rows to a byte." : ".");
  }
  return {.data = static_cast<const std::uint8_t*>(zero->data),
          .expert_stride = stride(0),
          .row_stride = stride(1),
          .col_stride = stride(2),
          .packed = !has_rows(rows)};
}

void check_scales(const char* call, const char* owner, const Weight& weight,
                  CheckedWeight& checked) {
  Matrix& matrix = checked.matrix;
  const FormatFacts facts = facts_of(matrix.format);
  const char* format = name_of(matrix.format);
  if (weight.zero && facts.zero == 0) {
    refuse(call, join(owner, "zero"), "was given, but ", format, " weights have no zero point.");
  }
  if (!facts.scaled && (weight.scale || weight.block)) {
    refuse(call, join(owner, weight.scale ? "scale" : "block"), "was given, but ", format,
           " weights have no scale.");
  }
  check_blocking(call, owner, weight, matrix.format);
  if (!facts.scaled) return;
  if (!weight.scale) {
    refuse(call, join(owner, "scale"), "is missing, but ", format,
           " weights need one: per tensor, channel or block.");
  }

  const DTypes fixed = {facts.scale_type};
  const Argument scale(call, owner, "scale", *weight.scale,
                       facts.block_cols == 0             ? kScaleTypes
                       : facts.scale_type == DType::e8m0 ? kE8m0Types
                                                         : fixed);
  scale.on(checked.device, "data");
  matrix.scales.data = scale->data;
  matrix.scales.dtype = scale_type(scale->dtype);
  matrix.scales.expert_stride = scale->stride[0];
  if (const std::optional<Extent> block = block_of(call, owner, weight, matrix.format)) {
    describe_blocked(scale, *block, weight.offset, checked);
  } else {
    describe_unblocked(scale, checked);
  }
  if (weight.zero) {
    const Argument zero(call, owner, "zero", *weight.zero, {DType::uint8});
    matrix.zeros = check_zeros(zero.on(checked.device, "data"), *scale, matrix);
  }
}

void check_global_scale(const char* call, const char* owner, const Weight& weight,
                        CheckedWeight& checked) {
  Matrix& matrix = checked.matrix;
  const char* format = name_of(matrix.format);
  if (!facts_of(matrix.format).global_scale) {
    if (!weight.global_scale) return;
    refuse(call, join(owner, "global_scale"), "was given, but ", format, " weights have none.");
  }
  if (!weight.global_scale) {
    refuse(call, join(owner, "global_scale"), "is missing, but ", format,
           " weights need one: FP32 ", text({checked.experts}),
           ", which multiplies each expert's values.");
  }
  const Argument scale(call, owner, "global_scale", *weight.global_scale, {DType::fp32});
  scale.on(checked.device, "data");
  const bool has_halves = matrix.rows % 2 == 0;
  const bool per_half = has_halves && scale.has_shape({checked.experts, 2});
  if (!per_half && !scale.has_shape({checked.experts}) && !scale.has_shape({checked.experts, 1})) {
    scale.fail_shape("must be ", text({checked.experts}), " (per expert)",
                     has_halves ? " or " + text({checked.experts, 2}) + " (gate and up)." : ".");
  }
  matrix.global_scale = {scale->data, scale->stride[0], per_half ? scale->stride[1] : 0};
  if (per_half) matrix.second_half = matrix.rows / 2;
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
  const std::int64_t cols = data->shape[2] * facts_of(format).codes_per_element();
  if (data.elements() == 0 || data->shape[0] > kMaxExperts ||
      data->shape[1] > std::int64_t{2} * kMaxSize || cols > kMaxSize) {
    data.fail_shape("must have 1 to ", kMaxExperts, " experts and sizes of 1 to ", kMaxSize, ".");
  }
  data.with_unit_last_stride();

  CheckedWeight checked;
  checked.experts = static_cast<int>(data->shape[0]);
  checked.device = data->device;
  Matrix& matrix = checked.matrix;
  matrix.data = static_cast<const std::uint8_t*>(data->data);
  matrix.rows = static_cast<int>(data->shape[1]);
  matrix.cols = static_cast<int>(cols);
  // An axis of size 1 may have any stride, which must not look like a misalignment.
  matrix.expert_stride_bytes = checked.experts > 1 ? data->stride[0] * size_bytes(data->dtype) : 0;
  matrix.row_stride_bytes = matrix.rows > 1 ? data->stride[1] * size_bytes(data->dtype) : 0;
  matrix.format = format;
  check_scales(call, owner, weight, checked);
  check_global_scale(call, owner, weight, checked);

  if (weight.bias) {
    matrix.bias = Argument(call, owner, "bias", *weight.bias, kValueTypes)
                      .on(checked.device, "data")
                      .shaped({checked.experts, matrix.rows}, "[experts, rows]")
                      .rows();
  }
  return checked;
}

}  // namespace octomoe::core
