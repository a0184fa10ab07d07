// Converting weights to and from their formats. Both run once, at loading, so they are plain.
#include "cpu/steps.h"

namespace octomoe::cpu {

void quantize(const core::Quantization& job, int threads) {
#pragma omp parallel for num_threads(threads)
  for (std::int64_t index = 0; index < job.blocks(); ++index) {
    // The compiler knows that the stores cannot change a copy.
    core::Quantization(job).quantize_block(index, 0, 1, [](float own) { return own; });
  }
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
