// The swapped tile for weights of 8 bits or more. A warp takes its weight rows in their own order.
#pragma once

#include "cuda/sm90/tiles/swapped.cuh"

namespace octomoe::cuda::sm90 {

template <int kRows>
struct NarrowTile : SwappedTile<kRows> {
  using Swapped = SwappedTile<kRows>;
  using Swapped::down, Swapped::kCount, Swapped::row, Swapped::sums, Swapped::warp;
  using Swapped::Swapped;

  __device__ __forceinline__ int output(int set, int i) const {
    return first_output(set) + quad_index() + i / 2 % 2 * (down ? 16 : 8);
  }

  /// This warp's first weight row in a set.
  __device__ __forceinline__ int first_output(int set) const {
    return down ? warp * 32 + set * 8 : set * kHalfOutputs + warp * 16;
  }

  /// For weights that wgmma reads where they are.
  __device__ __forceinline__ uint2 weights_descriptor(Stage stage, int set) const {
    const int first = down ? warp / 4 * kHalfOutputs + set * 8 : set * kHalfOutputs + warp / 4 * 64;
    return descriptor(stage.address() + first * kPanelBytes, down ? 2048 : 1024);
  }
  __device__ __forceinline__ static uint2 rows_descriptor(Stage stage) {
    return descriptor(stage.address() + Stage::kPanel);
  }

  /// A row's features lie in all eight warps, so they meet in shared memory for its maximum.
  template <Format kFormat>
  __device__ __forceinline__ void store_codes(const Activations& h, Transposed& transposed,
                                              const Item& item, int block) const {
#pragma unroll
    for (int first = 0; first < kRows; first += kTransposeRows) {
#pragma unroll
      for (int i = first / 2; i < (first + kTransposeRows) / 2; ++i) {
        transposed[row(i) - first][output(0, i)] = sums[0][i];
      }
      sync_math_warps();  // The rows are complete.
      const int own_row = warp * 2 + lane_index() / 16;
      const int col = lane_index() % 16 * 8;
      Octet values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = transposed[own_row][col + i];
      const QuantizedOctet<kFormat> quantized = quantize_block<kFormat>(values);
      sync_math_warps();  // They have been read.

      if (first + own_row >= item.rows) continue;
      store_quantized(h, item.first_row + first + own_row, block * kStepCols + col, quantized);
    }
  }

  /// From feature `features` on, it stores zeros.
  __device__ __forceinline__ void store_bf16(const Activations& h, const Item& item, int block,
                                             ColumnOrder order, int features) const {
#pragma unroll
    for (int first = 0; first < 4; first += 2) {  // The lane's two features.
      const int feature = block * kStepCols + output(0, first);
      std::uint8_t* target = h.codes + item.first_row * h.stride + 2 * order.place(feature);
#pragma unroll
      for (int i = first; i < kCount; i += i % 2 == 0 ? 1 : 3) {
        if (row(i) >= item.rows) continue;
        *reinterpret_cast<std::uint16_t*>(target + row(i) * static_cast<unsigned>(h.stride)) =
            feature < features ? core::float_to_bf16(sums[0][i]) : 0;
      }
    }
  }

  template <Format kFormat>
  __device__ __forceinline__ void store_partials(const Buffers& buffers, const Item& item,
                                                 int first_output, std::uint64_t policy) const {
    this->template store_partials_of<kFormat>(quad_index(), buffers, item, first_output, policy);
  }
};

}  // namespace octomoe::cuda::sm90
