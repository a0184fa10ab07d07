#include "reference/reference.h"

#include <algorithm>
#include <vector>

#include "core/threads.h"

namespace octomoe::oracle {
namespace {

using Vector = std::vector<double>;

Vector multiply(const core::Matrix& matrix, int expert, const Vector& input, int threads) {
  Vector output(matrix.rows);
#pragma omp parallel for num_threads(threads)
  for (int row = 0; row < matrix.rows; ++row) {
    double sum = 0;
    for (int col = 0; col < matrix.cols; ++col) {
      sum +=
          double{matrix.code(expert, row, col)} * matrix.scales.at(expert, row, col) * input[col];
    }
    output[row] = sum;
  }
  return output;
}

/// One expert's weighted result for one token.
Vector slot_result(const core::Layer& layer, int expert, const Vector& x, core::SlotFactors weight,
                   int threads) {
  const auto project = [&](const core::Matrix& matrix) {
    Vector sums = multiply(matrix, expert, x, threads);
    for (int row = 0; row < matrix.rows; ++row) {
      sums[row] = (sums[row] * weight.input + matrix.bias_at(expert, row)) * weight.gate_up;
    }
    return sums;
  };
  Vector h = project(layer.gate);
  const Vector up = layer.activation.gated ? project(layer.up) : h;
  std::ranges::transform(h, up, h.begin(), layer.activation.of(expert));

  Vector y = multiply(layer.down, expert, h, threads);
  for (int row = 0; row < layer.hidden(); ++row) {
    y[row] = (y[row] + layer.down.bias_at(expert, row)) * weight.output;
  }
  return y;
}

}  // namespace

void run(const core::Layer& layer, const core::Batch& batch, const Context& context) {
  const int hidden = layer.hidden();
  const int threads = core::thread_count(context);
  const auto out_row = [&](int token, int k) {
    return static_cast<double*>(
        batch.out.address(batch.combine ? token : std::int64_t{token} * batch.top_k + k));
  };

  for (int token = 0; token < batch.tokens; ++token) {
    for (int k = 0; k < batch.top_k; ++k) std::fill_n(out_row(token, k), hidden, 0.0);
    if (token >= batch.live()) continue;

    Vector x(hidden);
    for (int col = 0; col < hidden; ++col) {
      const double scale =
          batch.x.scales ? batch.x.scales.at(token, col / core::kActivationBlock) : 1;
      x[col] = batch.x.values.at(token, col) * scale;
      if (batch.add) out_row(token, 0)[col] = batch.add.at(token, col);
    }
    for (int k = 0; k < batch.top_k; ++k) {
      const int expert = layer.subset.local(batch.ids.int_at(token, k));
      if (expert < 0) continue;
      const Vector y = slot_result(layer, expert, x, batch.factors(token, k), threads);
      for (int col = 0; col < hidden; ++col) out_row(token, k)[col] += batch.scale * y[col];
    }
  }
}

}  // namespace octomoe::oracle
