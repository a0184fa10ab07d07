#include "reference/reference.h"

#include <algorithm>
#include <map>
#include <span>
#include <vector>

#include "core/threads.h"

namespace octomoe::oracle {
namespace {

using Vector = std::vector<double>;

/// Decoding a weight costs many products, so this many of an expert's slots share it.
constexpr std::size_t kSlotsAtOnce = 64;

struct Slot {
  int token;
  int k;
};

std::vector<Vector> multiply(const core::Matrix& matrix, int expert,
                             const std::vector<Vector>& inputs, int threads) {
  std::vector<Vector> outputs(inputs.size(), Vector(matrix.rows));
#pragma omp parallel for num_threads(threads)
  for (int row = 0; row < matrix.rows; ++row) {
    double sums[kSlotsAtOnce] = {};
    for (int col = 0; col < matrix.cols; ++col) {
      const double weight =
          double{matrix.code(expert, row, col)} * matrix.scales.at(expert, row, col);
      for (std::size_t i = 0; i < inputs.size(); ++i) sums[i] += weight * inputs[i][col];
    }
    for (std::size_t i = 0; i < inputs.size(); ++i)
      outputs[i][row] = sums[i] * matrix.global_scale_at(expert);
  }
  return outputs;
}

Vector input_row(const core::Batch& batch, int token, int hidden) {
  Vector x(hidden);
  for (int col = 0; col < hidden; ++col) {
    const double scale =
        batch.x.scales ? batch.x.scales.at(token, col / core::kActivationBlock) : 1;
    x[col] = batch.x.values.at(token, col) * scale;
  }
  return x;
}

double* out_row(const core::Batch& batch, Slot slot) {
  return static_cast<double*>(batch.out.address(
      batch.combine ? slot.token : std::int64_t{slot.token} * batch.top_k + slot.k));
}

/// Adds one expert's weighted results to the output.
void run_slots(const core::Layer& layer, const core::Batch& batch, int expert,
               std::span<const Slot> slots, int threads) {
  std::vector<Vector> x;
  std::vector<core::SlotFactors> weights;
  for (const Slot slot : slots) {
    x.push_back(input_row(batch, slot.token, layer.hidden()));
    weights.push_back(batch.factors(slot.token, slot.k));
  }
  const auto project = [&](const core::Matrix& matrix) {
    std::vector<Vector> sums = multiply(matrix, expert, x, threads);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      for (int row = 0; row < matrix.rows; ++row) {
        sums[i][row] =
            (sums[i][row] * weights[i].input + matrix.bias_at(expert, row)) * weights[i].gate_up;
      }
    }
    return sums;
  };
  std::vector<Vector> h = project(layer.gate);
  const std::vector<Vector> up = layer.activation.gated ? project(layer.up) : h;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    std::ranges::transform(h[i], up[i], h[i].begin(), layer.activation.of(expert));
  }

  const std::vector<Vector> y = multiply(layer.down, expert, h, threads);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    double* out = out_row(batch, slots[i]);
    for (int row = 0; row < layer.hidden(); ++row) {
      out[row] += batch.scale * ((y[i][row] + layer.down.bias_at(expert, row)) * weights[i].output);
    }
  }
}

}  // namespace

void run(const core::Layer& layer, const core::Batch& batch, const Context& context) {
  const int hidden = layer.hidden();
  std::map<int, std::vector<Slot>> slots_of;
  for (int token = 0; token < batch.tokens; ++token) {
    for (int k = 0; k < batch.top_k; ++k) std::fill_n(out_row(batch, {token, k}), hidden, 0.0);
    if (token >= batch.live()) continue;

    if (batch.add) {
      double* out = out_row(batch, {token, 0});
      for (int col = 0; col < hidden; ++col) out[col] = batch.add.at(token, col);
    }
    for (int k = 0; k < batch.top_k; ++k) {
      const int expert = layer.subset.local(batch.ids.int_at(token, k));
      if (expert >= 0) slots_of[expert].push_back({token, k});
    }
  }

  for (const auto& [expert, slots] : slots_of) {
    for (std::size_t first = 0; first < slots.size(); first += kSlotsAtOnce) {
      const std::size_t count = std::min(kSlotsAtOnce, slots.size() - first);
      run_slots(layer, batch, expert, std::span(slots).subspan(first, count),
                core::thread_count(context));
      if (context.between_chunks != nullptr) context.between_chunks();
    }
  }
}

}  // namespace octomoe::oracle
