// Gaussian weights in each format, with a guard page after every tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <list>
#include <ostream>
#include <random>

#include "core/element.h"
#include "guarded.h"
#include "octomoe/weight.h"

namespace octomoe::testing {

inline constexpr int kExperts = 4;

inline void fill_gaussian(const Guarded<float>& tensor, float deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::ranges::generate(tensor.values(), [&] { return normal(random); });
}

/// How a format is stored. A float has no block, and no scales.
struct Storage {  // NOLINT(*.Padding): the optional fields come last.
  const char* name;
  Format format;
  DType dtype;
  int bits;
  Extent block{};
  DType scale_dtype = DType::fp32;
  bool zeros = false;

  friend std::ostream& operator<<(std::ostream& out, const Storage& s) { return out << s.name; }
};

inline constexpr Storage kFp8 = {"fp8", Format::fp8, DType::fp8, 8, {128, 128}};
inline constexpr Storage kStorages[] = {
    kFp8,
    {"bf16", Format::bf16, DType::bf16, 16},
    {"fp16", Format::fp16, DType::fp16, 16},
    {"fp32", Format::fp32, DType::fp32, 32},
    {"int8", Format::int8, DType::int8, 8, {1, 128}, DType::bf16},
    {"uint8", Format::uint8, DType::uint8, 8, {1, 64}, DType::fp32, true},
    {"int4", Format::int4, DType::uint8, 4, {1, 32}, DType::fp16, true},
    {"mxfp4", Format::mxfp4, DType::uint8, 4, {1, 32}, DType::e8m0},
    {"nvfp4", Format::nvfp4, DType::uint8, 4, {1, 16}, DType::fp8}};

class RandomWeight {
 public:
  RandomWeight(const Storage& storage, std::int64_t rows, std::int64_t cols) {
    const std::int64_t elements = storage.bits == 4 ? cols / 2 : cols;
    weight_ = {.data = take(storage.dtype, rows, elements), .format = storage.format};
    const Guarded<float> values(DType::fp32, {kExperts, rows, cols});
    fill_gaussian(values, 1 / std::sqrt(static_cast<float>(cols)), rows);
    if (storage.bits > 8) {
      for (std::int64_t at = 0; const float value : values.values()) {
        core::store_float(weight_.data.data, storage.dtype, at++, value);
      }
      return;
    }
    weight_.block = storage.block;
    const auto grid = [&](DType dtype) {
      return take(dtype, (rows - 1) / storage.block[0] + 1, (cols - 1) / storage.block[1] + 1);
    };
    weight_.scale = grid(storage.scale_dtype);
    if (storage.zeros) weight_.zero = grid(DType::uint8);
    if (storage.format == Format::nvfp4) {
      const Tensor global = take(DType::fp32, 1, 1);
      for (int expert = 0; expert < kExperts; ++expert) {
        core::store_float(global.data, DType::fp32, expert,
                          0.003F * static_cast<float>(expert + 1));
      }
      weight_.global_scale = Tensor::contiguous(global.data, DType::fp32, {kExperts});
    }
    quantize(values.tensor(), weight_);
  }

  [[nodiscard]] const Weight& weight() const { return weight_; }

 private:
  Tensor take(DType dtype, std::int64_t rows, std::int64_t cols) {
    const std::initializer_list<std::int64_t> bytes = {kExperts, rows, cols,
                                                       core::size_bytes(dtype)};
    const void* data = memory_.emplace_back(DType::uint8, bytes).values().data();
    return Tensor::contiguous(data, dtype, {kExperts, rows, cols});
  }

  std::list<Guarded<std::uint8_t>> memory_;
  Weight weight_{};
};

}  // namespace octomoe::testing
