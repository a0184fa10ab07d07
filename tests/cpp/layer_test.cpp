// The C++ interface on each CPU path, with a guard page after every tensor.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <string>
#include <tuple>

#include "guarded.h"
#include "octomoe/octomoe.h"

namespace octomoe::testing {
namespace {

constexpr int kExperts = 4;
constexpr int kTopK = 2;

void fill_gaussian(const Guarded<float>& tensor, float deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::ranges::generate(tensor.values(), [&] { return normal(random); });
}

struct RandomWeight {
  Guarded<std::uint8_t> codes;
  Guarded<float> scales;
  Weight weight;

  RandomWeight(int rows, int cols)
      : codes(DType::fp8, {kExperts, rows, cols}),
        scales(DType::fp32, {kExperts, (rows + 127) / 128, (cols + 127) / 128}),
        weight{.data = codes.tensor(), .scale = scales.tensor(), .block = Extent{128, 128}} {
    const Guarded<float> values(DType::fp32, {kExperts, rows, cols});
    fill_gaussian(values, 1 / std::sqrt(static_cast<float>(cols)), rows);
    quantize(values.tensor(), weight);
  }
};

struct Case {
  RandomWeight gate_up;
  RandomWeight down;
  Experts experts;
  Router router{kTopK};
  Guarded<float> x;
  Guarded<float> logits;
  Guarded<std::int32_t> ids;
  Guarded<float> weights;
  Guarded<float> out;
  Guarded<std::uint8_t> workspace;

  Case(int tokens, int hidden, int intermediate)
      : gate_up(2 * intermediate, hidden),
        down(hidden, intermediate),
        experts(gate_up.weight, down.weight),
        x(DType::fp32, {tokens, hidden}),
        logits(DType::fp32, {tokens, kExperts}),
        ids(DType::int32, {tokens, kTopK}),
        weights(DType::fp32, {tokens, kTopK}),
        out(DType::fp32, {tokens, hidden}),
        workspace(DType::uint8,
                  {static_cast<std::int64_t>(experts.workspace_bytes(tokens, kTopK))}) {
    fill_gaussian(x, 1, 1);
    fill_gaussian(logits, 1, 2);
    router(logits.tensor(), ids.tensor(), weights.tensor());
    std::ranges::fill(out.values(), NAN);
    std::ranges::fill(workspace.values(), 0xFF);  // NaN in every float type.
  }
};

using Sizes = std::tuple<int, int, int>;

class EveryIsa : public ::testing::TestWithParam<std::tuple<std::string, Sizes>> {
 protected:
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread is running.
  void SetUp() override {
    const std::string& isa = std::get<0>(GetParam());
    setenv("OCTOMOE_CPU_ISA", isa.c_str(), 1);
    if (cpu_isa() != isa) GTEST_SKIP() << "this CPU has no " << isa;
  }
  void TearDown() override { unsetenv("OCTOMOE_CPU_ISA"); }
  // NOLINTEND(concurrency-mt-unsafe)
};

TEST_P(EveryIsa, MatchesTheReferenceInEveryRow) {
  const auto [tokens, hidden, intermediate] = std::get<1>(GetParam());
  const Case c(tokens, hidden, intermediate);
  const Guarded<double> expected(DType::fp64, {tokens, hidden});
  reference(c.experts, c.x.tensor(), c.ids.tensor(), c.weights.tensor(), expected.tensor());

  moe(c.x.tensor(), c.logits.tensor(), c.router, c.experts, c.out.tensor(), c.workspace.tensor());

  for (int token = 0; token < tokens; ++token) {
    double error = 0;
    double norm = 0;
    for (int index = token * hidden; index < (token + 1) * hidden; ++index) {
      error += std::pow(c.out.values()[index] - expected.values()[index], 2);
      norm += std::pow(expected.values()[index], 2);
    }
    // Everything on the CPU is FP32.
    EXPECT_LT(std::sqrt(error / norm), 1e-5) << "token " << token;
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EveryIsa,
                         ::testing::Combine(::testing::Values("portable", "avx2", "avx512"),
                                            ::testing::Values(Sizes{1, 256, 128}, Sizes{3, 7, 5},
                                                              Sizes{9, 129, 65},
                                                              Sizes{201, 1031, 33})));

TEST(Errors, NameTheArgumentAndLeaveTheOutputAlone) {
  const Case c(2, 16, 16);
  Tensor short_workspace = c.workspace.tensor();
  short_workspace.shape[0] -= 1;
  try {
    c.experts(c.x.tensor(), c.ids.tensor(), c.weights.tensor(), c.out.tensor(), short_workspace);
    ADD_FAILURE() << "no error";
  } catch (const ValueError& error) {
    EXPECT_TRUE(std::string(error.what()).starts_with("experts: workspace has")) << error.what();
  }
  EXPECT_TRUE(std::ranges::all_of(c.out.values(), [](float value) { return std::isnan(value); }));
}

TEST(Errors, MalformedViewsAreRefused) {
  const Case c(2, 16, 16);
  const auto call_with = [&](auto spoil) {
    Tensor x = c.x.tensor();
    spoil(x);
    c.experts(x, c.ids.tensor(), c.weights.tensor(), c.out.tensor(), c.workspace.tensor());
  };
  EXPECT_THROW(call_with([](Tensor& x) { x.data = nullptr; }), ValueError);
  EXPECT_THROW(call_with([](Tensor& x) { x.data = static_cast<char*>(x.data) + 1; }), ValueError);
  EXPECT_THROW(call_with([](Tensor& x) { x.rank = kMaxRank + 1; }), ValueError);
  EXPECT_THROW(call_with([](Tensor& x) { x.stride[0] = -16; }), ValueError);
  EXPECT_THROW(call_with([](Tensor& x) { x.device = {DeviceKind::cuda, 0}; }), ValueError);
  EXPECT_THROW(call_with([](Tensor& x) { x.dtype = DType::int32; }), TypeError);
}

TEST(Empty, NullPointersAreLegalWithoutTokens) {
  const Case c(1, 16, 16);
  const auto empty = [](DType dtype, int cols) {
    return Tensor::contiguous(nullptr, dtype, {0, cols});
  };
  EXPECT_EQ(c.experts.workspace_bytes(0, kTopK), 0U);
  EXPECT_NO_THROW(c.experts(empty(DType::bf16, 16), empty(DType::int32, kTopK),
                            empty(DType::fp32, kTopK), empty(DType::bf16, 16),
                            empty(DType::uint8, 1)));
}

}  // namespace
}  // namespace octomoe::testing
