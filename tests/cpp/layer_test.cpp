// The C++ interface on each CPU path, with a guard page after every tensor.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <string>
#include <tuple>

#include "guarded.h"
#include "octomoe/octomoe.h"
#include "random_weight.h"

namespace octomoe::testing {
namespace {

constexpr int kTopK = 2;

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

  Case(int tokens, int hidden, std::int64_t intermediate, const Storage& storage = kFp8,
       Precision precision = Precision::a16)
      : gate_up(storage, 2 * intermediate, hidden),
        down(storage, hidden, intermediate),
        experts(gate_up.weight(), down.weight(), {.precision = precision}),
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

  [[nodiscard]] int tokens() const { return static_cast<int>(x.tensor().shape[0]); }
};

using Sizes = std::tuple<int, int, int>;

class EveryIsa : public ::testing::TestWithParam<std::tuple<std::string, Storage, Sizes>> {
 protected:
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread is running.
  void SetUp() override {
    const std::string& isa = std::get<0>(GetParam());
    setenv("OCTOMOE_CPU_ISA", isa.c_str(), 1);
    if (cpu_isa() != isa) GTEST_SKIP() << "this CPU has no " << isa;
  }
  void TearDown() override { unsetenv("OCTOMOE_CPU_ISA"); }
  // NOLINTEND(concurrency-mt-unsafe)

  static Case make_case(Precision precision = Precision::a16) {
    const Storage& storage = std::get<1>(GetParam());
    const auto [tokens, hidden, intermediate] = std::get<2>(GetParam());
    const int odd = storage.bits == 4 ? 1 : 0;  // Nibbles come in pairs.
    return {tokens, hidden + (hidden & odd), intermediate + (intermediate & odd), storage,
            precision};
  }
};

/// The relative L2 error of some rows of the output.
double error_of(const Case& c, const Guarded<double>& expected, int first_token, int tokens) {
  double error = 0;
  double norm = 0;
  const int hidden = c.experts.hidden();
  for (int index = first_token * hidden; index < (first_token + tokens) * hidden; ++index) {
    error += std::pow(c.out.values()[index] - expected.values()[index], 2);
    norm += std::pow(expected.values()[index], 2);
  }
  return std::sqrt(error / norm);
}

/// The kernels that are not named for BF16 compute in FP32.
double tolerance(const Case& c, int top_k) {
  return c.experts.explain(c.tokens(), top_k).kernel.ends_with("bf16") ? 0.01 : 1e-5;
}

TEST_P(EveryIsa, MatchesTheReferenceInEveryRow) {
  const Case c = make_case();
  const Guarded<double> expected(DType::fp64, {c.tokens(), c.experts.hidden()});
  reference(c.experts, c.x.tensor(), c.ids.tensor(), c.weights.tensor(), expected.tensor());

  moe(c.x.tensor(), c.logits.tensor(), c.router, c.experts, c.out.tensor(), c.workspace.tensor());

  for (int token = 0; token < c.tokens(); ++token) {
    EXPECT_LT(error_of(c, expected, token, 1), tolerance(c, kTopK)) << "token " << token;
  }
}

using EveryIsaWithFourBits = EveryIsa;

/// The kernels that multiply integers give it one term, where FP32 input has two.
TEST_P(EveryIsaWithFourBits, MatchesTheReferenceWithBf16Input) {
  const Case c = make_case();
  const Guarded<std::uint16_t> x(DType::bf16, {c.tokens(), c.experts.hidden()});
  std::ranges::transform(c.x.values(), x.values().begin(), [](float value) {
    return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16U);
  });
  const Guarded<double> expected(DType::fp64, {c.tokens(), c.experts.hidden()});
  reference(c.experts, x.tensor(), c.ids.tensor(), c.weights.tensor(), expected.tensor());

  c.experts(x.tensor(), c.ids.tensor(), c.weights.tensor(), c.out.tensor(), c.workspace.tensor());

  EXPECT_LT(error_of(c, expected, 0, c.tokens()), std::max(tolerance(c, kTopK), 0x1p-12));
}

TEST_P(EveryIsa, GroupedClampsItsCountsAndLeavesOtherRows) {
  const Case c = make_case();
  const int last = c.tokens() - 1;
  const Guarded<std::int32_t> starts(DType::int32, {kExperts});
  const Guarded<std::int32_t> counts(DType::int32, {kExperts});
  std::ranges::copy(std::array{0, last / 2 + 1, INT32_MAX, last}, starts.values().begin());
  std::ranges::copy(std::array{last / 2, -5, 3, INT32_MAX}, counts.values().begin());
  for (int slot = 0; slot < c.tokens() * kTopK; ++slot) {
    c.ids.values()[slot] = slot % kTopK != 0 ? -1 : slot / kTopK == last ? 3 : 0;
    c.weights.values()[slot] = 1;
  }
  const Guarded<double> expected(DType::fp64, {c.tokens(), c.experts.hidden()});
  reference(c.experts, c.x.tensor(), c.ids.tensor(), c.weights.tensor(), expected.tensor());

  c.experts.grouped(c.x.tensor(), starts.tensor(), counts.tensor(), c.out.tensor(),
                    c.workspace.tensor());

  for (int token = 0; token <= last; ++token) {
    const double error = error_of(c, expected, token, 1);
    const bool claimed = token < last / 2 || token == last;
    EXPECT_TRUE(claimed ? error < tolerance(c, 1) : std::isnan(error)) << token << ": " << error;
  }
}

using EveryIsaWithA8 = EveryIsa;

TEST_P(EveryIsaWithA8, KeepsItsPromise) {
  const Case c = make_case(Precision::a8);
  const Guarded<double> expected(DType::fp64, {c.tokens(), c.experts.hidden()});
  reference(c.experts, c.x.tensor(), c.ids.tensor(), c.weights.tensor(), expected.tensor());

  c.experts(c.x.tensor(), c.ids.tensor(), c.weights.tensor(), c.out.tensor(), c.workspace.tensor());

  EXPECT_LT(error_of(c, expected, 0, c.tokens()), 0.05);
}

auto every_isa() { return ::testing::Values("portable", "avx2", "avx512f", "avx512", "amx"); }

INSTANTIATE_TEST_SUITE_P(Cpu, EveryIsa,
                         ::testing::Combine(every_isa(), ::testing::ValuesIn(kStorages),
                                            ::testing::Values(Sizes{1, 256, 128}, Sizes{3, 7, 5},
                                                              Sizes{9, 129, 65}, Sizes{41, 65, 521},
                                                              Sizes{341, 531, 33})));
INSTANTIATE_TEST_SUITE_P(
    Cpu, EveryIsaWithFourBits,
    ::testing::Combine(every_isa(), ::testing::Values(kStorages[6], kStorages[7], kStorages[8]),
                       ::testing::Values(Sizes{1, 256, 128}, Sizes{3, 7, 5}, Sizes{9, 129, 521})));
INSTANTIATE_TEST_SUITE_P(
    Cpu, EveryIsaWithA8,
    ::testing::Combine(every_isa(),
                       ::testing::Values(kFp8, kStorages[4], kStorages[6], kStorages[7]),
                       ::testing::Values(Sizes{21, 257, 257}, Sizes{75, 641, 256})));

TEST(Sort, AlignsEachExpertAndLeavesOutUnknownIds) {
  const Guarded<std::int32_t> ids(DType::int32, {3, 2});
  std::ranges::copy(std::array{2, -1, 0, 2, 3, 2}, ids.values().begin());
  const SortSizes sizes = sort_sizes(6, 3, 2);
  const Guarded<std::int32_t> slots(DType::int32, {sizes.slots});
  const Guarded<std::int32_t> starts(DType::int32, {3});
  const Guarded<std::int32_t> counts(DType::int32, {3});
  const Guarded<std::uint8_t> workspace(DType::uint8,
                                        {static_cast<std::int64_t>(sizes.workspace_bytes)});

  sort(ids.tensor(), 3, {slots.tensor(), starts.tensor(), counts.tensor()}, workspace.tensor(), 2);

  EXPECT_TRUE(std::ranges::equal(slots.values().first(6), std::array{2, -1, 0, 3, 5, -1}));
  EXPECT_TRUE(std::ranges::equal(starts.values(), std::array{0, 2, 2}));
  EXPECT_TRUE(std::ranges::equal(counts.values(), std::array{1, 0, 3}));
}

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

TEST(Errors, KeepTheArgumentApartFromTheProblem) {
  try {
    const Router router(0);
    FAIL();
  } catch (const ValueError& error) {
    EXPECT_STREQ(error.what(), "Router: top_k is 0, but must be from 1 to 64.");
    EXPECT_EQ(error.argument(), "top_k");
    EXPECT_STREQ(error.problem(), "is 0, but must be from 1 to 64.");
  }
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
