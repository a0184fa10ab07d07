// The tile for more than 64 rows. Rows take wgmma's 64-row side, one half of them for each
// warpgroup, and the weights take the other side.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "cuda/sorted/intermediates.cuh"
#include "cuda/sorted/packed.cuh"

namespace octomoe::cuda::sm90 {

struct WideTile {
  static constexpr int kCount = kHalfOutputs / 2;

  int warp;  ///< Among the math warps.
  float sums[2][kCount] = {};

  __device__ __forceinline__ explicit WideTile(const Start& start) : warp(start.warp) {}

  __device__ __forceinline__ int row(int i) const {
    return warp * 16 + quad_index() + i / 2 % 2 * 8;
  }
  __device__ __forceinline__ int output(int half, int i) const {
    return half * kHalfOutputs + i / 4 * 8 + 2 * lane_in_quad() + i % 2;
  }

  __device__ __forceinline__ uint2 rows_descriptor(Stage stage) const {
    return descriptor(stage.address() + Stage::kPanel + warp / 4 * 64 * kPanelBytes);
  }

  template <Format kFormat>
  __device__ __forceinline__ void store_codes(const Activations& h, Transposed&, const Item& item,
                                              int block) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) {  // The lane's two rows.
      Extreme<kFormat> extreme;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) extreme.add(sums[0][i / 2 * 4 + first + i % 2]);
      const float scale = extreme.template scale<4>();
      const float factor = core::fp8_inverse_scale(scale);
      if (row(first) < item.rows && lane_in_quad() == 0) {
        store_scale<kFormat>(h, item.first_row + row(first), block, scale);
      }
      if constexpr (kFormat == Format::fp16) {
        store_pairs(h, item, block, first,
                    [&](float low, float high) { return pack_fp16(low * factor, high * factor); });
      } else {
        store_bytes<kFormat>(h, item, block, first, factor);
      }
    }
  }

  /// Only BF16 weights take this form. Past their last row they are zeros, and so is the result.
  __device__ __forceinline__ void store_bf16(const Activations& h, const Item& item, int block,
                                             ColumnOrder, int /*features*/) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) store_pairs(h, item, block, first, pack_bf16);
  }

  template <Format kFormat>
  __device__ __forceinline__ void store_partials(const Buffers& buffers, const Item& item,
                                                 int first_output, std::uint64_t policy) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) {  // The lane's two rows.
      if (row(first) >= item.rows) continue;
      std::uint16_t* target = buffers.partials + first_output + lane_in_quad() * 8 +
                              std::int64_t{item.first_row + row(first)} * buffers.partial_stride;
#pragma unroll
      for (int run = 0; run < kTileOutputs / kPartialRun; ++run) {
        const float* values = &sums[run / 4][run % 4 * 16 + first];
        const uint2 even = pack_partials<kFormat>(values[0], values[4], values[8], values[12]);
        const uint2 odd = pack_partials<kFormat>(values[1], values[5], values[9], values[13]);
        store(reinterpret_cast<uint4*>(target + run * kPartialRun),
              make_uint4(even.x, even.y, odd.x, odd.y), policy);
      }
    }
  }

  /// The same in a byte each: see sorted/packed.cuh.
  __device__ __forceinline__ void store_packed(const Buffers& buffers, const Item& item,
                                               int first_output, std::uint64_t policy) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) {  // The lane's two rows.
      if (row(first) >= item.rows) continue;
      const PackedRow target(buffers, item.first_row + row(first));
      const int col = first_output + lane_in_quad() * 8;
      std::uint32_t scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Packer packer;
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) packer.add(sums[half][i / 2 * 4 + first + i % 2]);
        scales[half] = packer.choose_scale();
#pragma unroll
        for (int run = 0; run < 4; run += 2) {
          std::uint32_t words[4];
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            const float* values = &sums[half][(run + w / 2) * 16 + first + w % 2];
            words[w] = packer.pack(values[0], values[4], values[8], values[12]);
          }
          store(target.codes(col) + half * kHalfOutputs + run * kPartialRun,
                make_uint4(words[0], words[1], words[2], words[3]), policy);
        }
      }
      *reinterpret_cast<std::uint32_t*>(target.scale(col)) = scales[0] >> 16 | scales[1];
    }
  }

 private:
  /// Stores the row of sums[0][first], times `factor`, as 8-bit codes.
  template <Format kFormat>
  __device__ __forceinline__ void store_bytes(const Activations& h, const Item& item, int block,
                                              int first, float factor) const {
#pragma unroll
    for (int octet = 0; octet < 16; octet += 8) {
      // Word w has the lane's four codes of 16 columns. After the exchange, lane w has all 16.
      std::uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float* values = &sums[0][4 * (octet + 2 * w) + first];
        words[w] = pack_codes<kFormat>(values[0] * factor, values[1] * factor, values[4] * factor,
                                       values[5] * factor);
      }
      transpose_quad(words);
      if (row(first) >= item.rows) continue;
      const int col = block * kStepCols + octet * 8 + lane_in_quad() * 16;
      *reinterpret_cast<uint4*>(h.codes + (item.first_row + row(first)) * h.stride + col) =
          make_uint4(
              __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
              __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632));
    }
  }

  /// Stores the row of sums[0][first] in a 16-bit type.
  template <class Pack>
  __device__ __forceinline__ void store_pairs(const Activations& h, const Item& item, int block,
                                              int first, Pack pack_pair) const {
    auto* target = reinterpret_cast<uint4*>(h.codes + (item.first_row + row(first)) * h.stride) +
                   block * (kStepCols / 8) + lane_in_quad();
#pragma unroll
    for (int octet = 0; octet < 16; octet += 4) {
      std::uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float* pair = &sums[0][4 * (octet + w) + first];
        words[w] = pack_pair(pair[0], pair[1]);
      }
      transpose_quad(words);
      if (row(first) < item.rows)
        target[octet] = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }
};

}  // namespace octomoe::cuda::sm90
