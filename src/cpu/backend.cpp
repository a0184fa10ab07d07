#include "cpu/backend.h"

#include <algorithm>

#include "core/threads.h"
#include "cpu/isa.h"
#include "cpu/steps.h"

namespace octomoe::cpu {
namespace {

class CpuBackend final : public core::Backend {
 public:
  [[nodiscard]] core::Choice plan(const core::Layer& layer, int tokens, int top_k,
                                  const Tuning& /*tuning*/) const override {
    const bool a8 = layer.precision == Precision::a8;
    const bool few_rows =
        !layer.batch_invariant && std::int64_t{tokens} * top_k <= layer.subset.total;
    return {.kernel = best_level().engine_for(layer, few_rows).name,
            .reason = "the fastest for this work that this CPU has and OCTOMOE_CPU_ISA allows",
            .precision = a8 ? Precision::a8 : Precision::a16,
            .chunk_tokens = max_chunk_tokens(layer, top_k),
            .variant = few_rows ? 1 : 0};
  }

  [[nodiscard]] std::size_t workspace_bytes(const core::Layer& layer, int tokens,
                                            int top_k) const override {
    return layer_workspace_bytes(layer, std::min(tokens, max_chunk_tokens(layer, top_k)), top_k);
  }

  void run(const core::Layer& layer, const core::Batch& batch, const core::Choice& choice,
           std::byte* workspace, const Context& context) const override {
    const Engine& engine = best_level().engine_for(layer, choice.variant != 0);
    run_layer(engine, layer, batch, workspace, core::thread_count(context), context.crew);
  }

  void route(const core::Routing& routing, Device /*device*/,
             const Context& context) const override {
    cpu::route(routing, core::thread_count(context));
  }

  void assign(const core::Grouping& grouping, Device /*device*/,
              const Context& /*context*/) const override {
    for (int index = 0; index < grouping.rows; ++index) grouping.assign(index);
  }

  void sort(const core::Sorting& job, Device /*device*/,
            const Context& /*context*/) const override {
    cpu::sort(job);
  }

  void quantize(const core::Quantization& job, Device /*device*/,
                const Context& context) const override {
    cpu::quantize(job, core::thread_count(context));
  }

  void dequantize(const core::Matrix& matrix, int experts, float* out, Device /*device*/,
                  const Context& context) const override {
    cpu::dequantize(matrix, experts, out, core::thread_count(context));
  }

  void send(const core::Copies& copies, Device /*device*/,
            const Context& /*context*/) const override {
    for (const core::Copies::Run& run : copies.runs) std::copy_n(run.source, run.bytes, run.target);
  }

  void read_probe(const std::byte* data, std::size_t bytes, Device /*device*/,
                  const Context& context) const override {
    constexpr std::size_t kPieceBytes = std::size_t{256} << 10U;
    const Level& level = best_level();
#pragma omp parallel for num_threads(core::thread_count(context)) schedule(dynamic)
    for (std::size_t first = 0; first < bytes; first += kPieceBytes) {
      [[maybe_unused]] const volatile auto seen =
          level.read(data + first, std::min(kPieceBytes, bytes - first));
    }
  }
};

}  // namespace

const core::Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

const char* isa_name() { return best_level().name; }

double arithmetic_probe(Format format, Precision precision, const Context& context) {
  const Engine& engine = best_level().engine_for(format, precision);
  double operations = 0;
#pragma omp parallel num_threads(core::thread_count(context)) reduction(+ : operations)
  operations += engine.spin();
  return operations;
}

}  // namespace octomoe::cpu
