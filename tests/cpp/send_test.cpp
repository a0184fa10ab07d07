#include "octomoe/send.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "octomoe/error.h"

namespace octomoe {
namespace {

using Values = std::array<float, 6>;

constexpr Values kValues = {1, 2, 3, 4, 5, 6};

template <class Array>
Tensor view(Array& values) {
  return Tensor::contiguous(values.data(), DType::fp32, {2, 3});
}

TEST(Send, CopiesEachTensor) {
  std::array<Values, 2> targets{};
  const Tensor empty = Tensor::contiguous(nullptr, DType::int32, {0, 3});
  const std::vector<Transfer> transfers = {
      {view(kValues), view(targets[0])}, {empty, empty}, {view(kValues), view(targets[1])}};
  EXPECT_TRUE(try_send(transfers, {}));
  EXPECT_EQ(targets, (std::array{kValues, kValues}));
}

TEST(Send, CopiesNothingIfOneDiffers) {
  std::array<Tensor, 5> sources;
  sources.fill(view(kValues));
  sources[0].dtype = DType::int32;
  sources[1].shape[0] = 1;
  sources[2].stride = {1, 2};
  sources[3].rank = 1;
  sources[4].device = {DeviceKind::cuda, 0};
  for (const Tensor& source : sources) {
    Values target{};
    const std::vector<Transfer> transfers = {{view(kValues), view(target)}, {source, view(target)}};
    EXPECT_FALSE(try_send(transfers, {}));
    EXPECT_EQ(target, Values{});
  }
}

TEST(Send, RefusesNullData) {
  Values target{};
  const Tensor null = Tensor::contiguous(nullptr, DType::fp32, {2, 3});
  for (const Transfer& transfer : {Transfer{null, view(target)}, Transfer{view(kValues), null}}) {
    EXPECT_THROW(static_cast<void>(try_send({&transfer, 1}, {})), ValueError);
  }
}

TEST(Send, RefusesTooMany) {
  Values target{};
  const std::vector<Transfer> transfers(kMaxTransfers + 1, {view(kValues), view(target)});
  EXPECT_THROW(static_cast<void>(try_send(transfers, {})), ValueError);
}

}  // namespace
}  // namespace octomoe
