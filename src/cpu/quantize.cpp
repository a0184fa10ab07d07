// Converting weights to and from FP8. Both run once, at loading, so they are plain.
#include <algorithm>

#include "cpu/steps.h"

namespace octomoe::cpu {
namespace {

/// `job` is a copy, which the compiler knows that the stores cannot change.
void quantize_block(const core::Quantization job, std::int64_t index) {  // NOLINT(*-value-param)
  const core::Quantization::Block block = job.block(index);
  const auto for_each_element = [&](auto visit) {
    for (int row = block.rows.begin; row < block.rows.end; ++row) {
      for (int col = block.cols.begin; col < block.cols.end; ++col) visit(row, col);
    }
  };
  float largest = 0;
  for_each_element([&](int row, int col) {
    largest = std::max(largest, job.magnitude(block.expert, row, col));
  });
  const float scale = core::fp8_scale(largest);
  job.set_scale(block, scale);
  for_each_element([&](int row, int col) { job.set_code(block.expert, row, col, scale); });
}

}  // namespace

void quantize(const core::Quantization& job, int threads) {
#pragma omp parallel for num_threads(threads)
  for (std::int64_t index = 0; index < job.blocks(); ++index) quantize_block(job, index);
}

void dequantize(const core::Matrix& matrix, int experts, float* out, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int index = 0; index < experts * matrix.rows; ++index) {
    const int expert = index / matrix.rows;
    const int row = index % matrix.rows;
    float* values = out + std::int64_t{index} * matrix.cols;
    for (int col = 0; col < matrix.cols; ++col) values[col] = matrix.value(expert, row, col);
  }
}

}  // namespace octomoe::cpu
