// The C interface gives the C++ one's bits, and a status where that throws.
#include "octomoe/c.h"

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "octomoe/octomoe.h"

namespace octomoe {
namespace {

// Programs have these compiled in.
static_assert(sizeof(octomoe_tensor) == 152 && sizeof(octomoe_weight) == 88 &&
              sizeof(octomoe_experts_options) == 120 && sizeof(octomoe_call_options) == 56 &&
              sizeof(octomoe_router_options) == 48 && sizeof(octomoe_plan) == 336);
static_assert(OCTOMOE_INT64 == static_cast<int>(DType::int64) &&
              OCTOMOE_FORMAT_MXFP4 == static_cast<int>(Format::mxfp4) &&
              OCTOMOE_FORMAT_NVFP4 == static_cast<int>(Format::nvfp4) &&
              OCTOMOE_SITU == static_cast<int>(ActivationKind::situ) &&
              OCTOMOE_PRECISION_FAST == static_cast<int>(Precision::fast));

/// The same memory, described for both interfaces.
template <class T>
struct Both {
  std::vector<T> values;
  Tensor cpp;
  octomoe_tensor c;

  Both(DType dtype, std::initializer_list<std::int64_t> shape)
      : cpp(Tensor::contiguous(nullptr, dtype, shape)) {
    values.resize(cpp.shape[0] * cpp.stride[0]);
    for (std::size_t i = 0; dtype == DType::fp32 && i < values.size(); ++i) {
      values[i] = static_cast<T>(std::sin(static_cast<double>(i * i + values.size())));
    }
    cpp.data = values.data();
    c = octomoe_contiguous(cpp.data, static_cast<int>(dtype), OCTOMOE_CPU, cpp.rank, shape.begin());
  }
};

class CInterface : public testing::Test {
 protected:
  Both<float> values{DType::fp32, {4, 32, 32}};
  Both<std::uint8_t> codes{DType::uint8, {4, 32, 16}};
  Both<float> scale{DType::fp32, {4, 32, 2}};
  Both<float> each{DType::fp32, {4}};
  Both<float> x{DType::fp32, {3, 32}};
  Both<float> logits{DType::fp32, {3, 4}};
  Both<float> out{DType::fp32, {3, 32}};
  Both<float> expected{DType::fp32, {3, 32}};
  Both<std::uint8_t> workspace{DType::uint8, {1 << 20}};
  Weight cpp_weight{
      .data = codes.cpp, .scale = scale.cpp, .block = {{1, 16}}, .format = Format::int4};
  octomoe_weight weight = OCTOMOE_DEFAULT_WEIGHT;
  octomoe_experts_options options = OCTOMOE_DEFAULT_EXPERTS_OPTIONS;
  octomoe_experts* experts = nullptr;
  octomoe_router* router = nullptr;

  void SetUp() override {
    weight.data = &codes.c;
    weight.scale = &scale.c;
    weight.format = OCTOMOE_FORMAT_INT4;
    weight.block[0] = 1;
    weight.block[1] = 16;
    ASSERT_EQ(octomoe_quantize(&values.c, &weight, nullptr), OCTOMOE_OK) << octomoe_last_error();
  }
  void TearDown() override {
    octomoe_experts_destroy(experts);
    octomoe_router_destroy(router);
  }
  octomoe_status create() {
    return octomoe_experts_create(&weight, &weight, &weight, &options, &experts);
  }
};

TEST_F(CInterface, TheDefaultsAreThoseOfCpp) {
  const octomoe_router_options rule = OCTOMOE_DEFAULT_ROUTER_OPTIONS;
  const octomoe_call_options call = OCTOMOE_DEFAULT_CALL_OPTIONS;
  ASSERT_EQ(create(), OCTOMOE_OK);
  ASSERT_EQ(octomoe_router_create(2, &rule, &router), OCTOMOE_OK);
  ASSERT_EQ(octomoe_moe(&x.c, &logits.c, router, experts, &out.c, &workspace.c, &call, nullptr),
            OCTOMOE_OK);

  const Experts same(cpp_weight, cpp_weight, cpp_weight);
  moe(x.cpp, logits.cpp, Router(2), same, expected.cpp, workspace.cpp);
  EXPECT_EQ(out.values, expected.values);

  octomoe_plan plan;
  std::size_t bytes = 0;
  ASSERT_EQ(octomoe_experts_explain(experts, 3, 2, &plan), OCTOMOE_OK);
  ASSERT_EQ(octomoe_experts_workspace_bytes(experts, 3, 2, &bytes), OCTOMOE_OK);
  EXPECT_EQ(plan.kernel, same.explain(3, 2).kernel);
  EXPECT_EQ(bytes, same.workspace_bytes(3, 2));
}

TEST_F(CInterface, OptionsArrive) {
  options.activation = OCTOMOE_GELU;
  options.beta.each = &each.c;
  options.limit.value = 1;
  options.clamp = OCTOMOE_CLAMP_OUTPUT;
  options.batch_invariant = 1;
  octomoe_router_options rule = OCTOMOE_DEFAULT_ROUTER_OPTIONS;
  rule.score = OCTOMOE_SCORE_SIGMOID;
  rule.renormalize = 0;
  rule.groups = 2;
  rule.bias = &each.c;
  octomoe_call_options call = OCTOMOE_DEFAULT_CALL_OPTIONS;
  call.scale = 3;
  call.weight_on = OCTOMOE_WEIGHT_ON_INPUT;
  call.add = &x.c;
  const Both<std::int32_t> ids(DType::int32, {3, 2});
  const Both<float> weights(DType::fp32, {3, 2});
  const Both<double> exact(DType::fp64, {3, 32});
  const octomoe_context context = {nullptr, 2};
  ASSERT_EQ(create(), OCTOMOE_OK);
  ASSERT_EQ(octomoe_router_create(2, &rule, &router), OCTOMOE_OK);
  ASSERT_EQ(octomoe_router_run(router, &logits.c, &ids.c, &weights.c, &context), OCTOMOE_OK);
  ASSERT_EQ(
      octomoe_experts_run(experts, &x.c, &ids.c, &weights.c, &out.c, &workspace.c, &call, &context),
      OCTOMOE_OK);
  ASSERT_EQ(octomoe_reference(experts, &x.c, &ids.c, &weights.c, &exact.c, &call, &context),
            OCTOMOE_OK);

  const Experts same(cpp_weight, cpp_weight, cpp_weight,
                     {.activation = {.kind = ActivationKind::gelu,
                                     .beta = each.cpp,
                                     .limit = 1.0F,
                                     .clamp = Clamp::output},
                      .batch_invariant = true});
  const CallOptions same_call = {.scale = 3, .weight_on = WeightOn::input, .add = x.cpp};
  moe(x.cpp, logits.cpp,
      Router(2, {.score = Score::sigmoid, .renormalize = false, .bias = each.cpp, .groups = 2}),
      same, expected.cpp, workspace.cpp, same_call);
  EXPECT_EQ(out.values, expected.values);
  const Both<double> same_exact(DType::fp64, {3, 32});
  reference(same, x.cpp, ids.cpp, weights.cpp, same_exact.cpp, same_call);
  EXPECT_EQ(exact.values, same_exact.values);
}

TEST_F(CInterface, GlobalScalesAndCapsArrive) {
  const Both<std::uint8_t> block_scales(DType::fp8, {4, 32, 2});
  each.values = {0.001F, 0.002F, 0.003F, 0.004F};
  weight.format = OCTOMOE_FORMAT_NVFP4;
  weight.scale = &block_scales.c;
  weight.global_scale = &each.c;
  options.activation = OCTOMOE_SITU;
  options.gate_cap = 1;
  options.up_cap = 2;
  options.precision = OCTOMOE_PRECISION_FAST;
  ASSERT_EQ(octomoe_quantize(&values.c, &weight, nullptr), OCTOMOE_OK) << octomoe_last_error();
  ASSERT_EQ(create(), OCTOMOE_OK) << octomoe_last_error();
  ASSERT_EQ(octomoe_router_create(2, nullptr, &router), OCTOMOE_OK);
  ASSERT_EQ(octomoe_moe(&x.c, &logits.c, router, experts, &out.c, &workspace.c, nullptr, nullptr),
            OCTOMOE_OK);

  const Weight nvfp4{.data = codes.cpp,
                     .scale = block_scales.cpp,
                     .format = Format::nvfp4,
                     .global_scale = each.cpp};
  const Experts same(
      nvfp4, nvfp4, nvfp4,
      {.activation = {.kind = ActivationKind::situ, .gate_cap = 1.0F, .up_cap = 2.0F}});
  moe(x.cpp, logits.cpp, Router(2), same, expected.cpp, workspace.cpp);
  EXPECT_NE(out.values[0], 0);
  EXPECT_EQ(out.values, expected.values);
}

TEST_F(CInterface, StructsOfTheFirstReleaseAreReadNoFurtherThanTheirSize) {
  weight.size = 80;
  weight.global_scale = &each.c;
  options.size = 112;
  options.gate_cap = options.up_cap = -1;
  ASSERT_EQ(create(), OCTOMOE_OK) << octomoe_last_error();
  ASSERT_EQ(octomoe_router_create(2, nullptr, &router), OCTOMOE_OK);
  ASSERT_EQ(octomoe_moe(&x.c, &logits.c, router, experts, &out.c, &workspace.c, nullptr, nullptr),
            OCTOMOE_OK);

  const Experts same(cpp_weight, cpp_weight, cpp_weight);
  moe(x.cpp, logits.cpp, Router(2), same, expected.cpp, workspace.cpp);
  EXPECT_EQ(out.values, expected.values);
}

TEST_F(CInterface, SortsAndRunsGroups) {
  Both<std::int32_t> ids(DType::int32, {3});
  std::ranges::copy(std::array{2, 0, 2}, ids.values.begin());
  const Both<std::int32_t> slots(DType::int32, {3});
  const Both<std::int32_t> starts(DType::int32, {4});
  const Both<std::int32_t> counts(DType::int32, {4});
  std::int64_t length = 0;
  std::size_t bytes = 0;
  ASSERT_EQ(octomoe_sort_sizes(3, 4, 1, &length, &bytes), OCTOMOE_OK);
  ASSERT_EQ(length, 3);
  ASSERT_EQ(octomoe_sort(&ids.c, 4, 1, &slots.c, &starts.c, &counts.c, &workspace.c, nullptr),
            OCTOMOE_OK);
  EXPECT_EQ(slots.values, (std::vector{1, 0, 2}));

  ASSERT_EQ(create(), OCTOMOE_OK);
  ASSERT_EQ(octomoe_experts_grouped(experts, &x.c, &starts.c, &counts.c, &out.c, &workspace.c,
                                    nullptr, nullptr),
            OCTOMOE_OK);
  Experts(cpp_weight, cpp_weight, cpp_weight)
      .grouped(x.cpp, starts.cpp, counts.cpp, expected.cpp, workspace.cpp);
  EXPECT_EQ(out.values, expected.values);
}

TEST_F(CInterface, DequantisesWithinHalfAStep) {
  const Both<float> back(DType::fp32, {4, 32, 32});
  const std::vector<float> before = values.values;
  ASSERT_EQ(octomoe_dequantize(&weight, &back.c, nullptr), OCTOMOE_OK);
  EXPECT_NE(back.values, before);
  for (std::size_t i = 0; i < before.size(); ++i) ASSERT_NEAR(back.values[i], before[i], 0.5 / 7);
}

TEST_F(CInterface, BadArgumentsGetAStatusAndAMessage) {
  const auto expect = [&](octomoe_status status, const std::string& start) {
    EXPECT_EQ(create(), status);
    EXPECT_EQ(experts, nullptr);
    EXPECT_EQ(std::string(octomoe_last_error()).substr(0, start.size()), start);
  };
  scale.c.dtype = OCTOMOE_INT32;
  expect(OCTOMOE_TYPE_ERROR, "Experts: ");
  options.layout = 256;
  expect(OCTOMOE_VALUE_ERROR, "Experts: layout is 256, but must be from 0 to 3.");
  options.size = 0;
  expect(OCTOMOE_VALUE_ERROR, "Experts: options.size is 0, but must be 120.");
  scale.c.rank = 9;
  expect(OCTOMOE_VALUE_ERROR, "Experts: gate_up.scale.rank is 9, but must be from 0 to 8.");
  weight.data = nullptr;
  expect(OCTOMOE_VALUE_ERROR, "Experts: gate_up.data is NULL, but must be given.");
  EXPECT_EQ(octomoe_router_run(nullptr, &logits.c, &x.c, &x.c, nullptr), OCTOMOE_VALUE_ERROR);
}

}  // namespace
}  // namespace octomoe
