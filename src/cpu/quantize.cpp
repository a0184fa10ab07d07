// Converting weights to and from their formats.
#include <omp.h>

#include <algorithm>
#include <vector>

#include "cpu/steps.h"

namespace octomoe::cpu {
namespace {

/// All the threads take each block, a row each at a time.
void quantize_large(const core::Quantization& job, int threads) {
  std::vector<float> largest(threads);
#pragma omp parallel num_threads(threads)
  {
    const core::Share share{.row = omp_get_thread_num(), .rows = omp_get_num_threads()};
    const auto merge = [&](float own) {
#pragma omp barrier  // The last numbers have been read.
      largest[share.row] = own;
#pragma omp barrier  // These are complete.
      return std::ranges::max(largest);
    };
    for (std::int64_t index = 0; index < job.blocks(); ++index) {
      core::Quantization(job).quantize_block(index, share, merge);
    }
  }
}

}  // namespace

void quantize(const core::Quantization& job, int threads) {
  if (!job.searches && job.has_large_blocks() && job.blocks() < threads) {
    quantize_large(job, threads);
    return;
  }
#pragma omp parallel for num_threads(threads)
  for (int part = 0; part < threads; ++part) {
    const core::Quantization own = job;  // The compiler knows that the stores cannot change a copy.
    const std::int64_t end = own.blocks() * (part + 1) / threads;
    for (std::int64_t index = own.blocks() * part / threads; index < end; ++index) {
      own.quantize_block<true>(index, {}, [](float largest) { return largest; });
    }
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
