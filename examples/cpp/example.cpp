// Routes one token through two experts on the CPU. Each computes its own factor times relu(x)^2.
#include <octomoe/octomoe.h>

#include <array>
#include <iostream>
#include <vector>

int main() {
  using octomoe::DType;
  using octomoe::Tensor;

  const std::array<float, 8> up = {1, 0, 0, 1, 1, 0, 0, 1};
  const std::array<float, 8> down = {1, 0, 0, 1, 10, 0, 0, 10};
  const octomoe::Experts experts(
      {.data = Tensor::contiguous(up.data(), DType::fp32, {2, 2, 2})},
      {.data = Tensor::contiguous(down.data(), DType::fp32, {2, 2, 2})},
      {.layout = octomoe::Layout::ungated, .activation = {.kind = octomoe::ActivationKind::relu2}});
  std::vector<std::byte> workspace(experts.workspace_bytes(1, 1));

  const std::array<float, 2> x = {2, 3};
  const std::array<float, 2> logits = {0, 5};
  std::array<float, 2> y = {};
  const auto row = [](const float* values) {
    return Tensor::contiguous(values, DType::fp32, {1, 2});
  };
  octomoe::moe(row(x.data()), row(logits.data()), octomoe::Router(1), experts, row(y.data()),
               Tensor::contiguous(workspace.data(), DType::uint8, {std::ssize(workspace)}));
  std::cout << y[0] << ' ' << y[1] << '\n';
}
