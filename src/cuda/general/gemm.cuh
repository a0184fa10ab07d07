// Either GEMM of the general pipeline, for any weights. staged/ has a faster one for aligned ones.
//
//   gate/up  h[slot, :] = act(x[token] * gate[e]^T, x[token] * up[e]^T)
//   down     partials[slot, :] = h[slot] * down[e]^T
//
// A block takes up to 128 slots of one expert times two halves of 64 weight rows, 64 columns at a
// time. Every thread expands and scales 32 weights into shared memory, so nothing after that knows
// the format. Latency is the limit: only a second block on the multiprocessor hides any of it.
#pragma once

#include <array>
#include <type_traits>

#include "core/batch.h"
#include "cuda/general/plan.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/rows/octet.cuh"

namespace octomoe::cuda::general {

inline constexpr int kThreads = 256;
inline constexpr int kStepCols = 64;
inline constexpr int kRunCols = kTileOutputs * kStepCols / kThreads;  ///< One thread's weights.

struct Half {
  core::Matrix matrix;
  bool whole_runs;  ///< Whether a run is aligned 16-byte words with one scale in each half.

  static Half of(const core::Matrix& matrix) {
    return {matrix, matrix.is_aligned(16) && matrix.scales.constant_over_cols(kRunCols / 2)};
  }
};

struct Params {
  core::Layer layer;
  core::Batch batch;
  const int* order;  ///< The slots by expert, each expert's filled up with -1 to whole tiles.
  int tiles;         ///< At most.
  // Rows are padded with zeros to a multiple of kTileOutputs.
  core::Array x;
  core::Array h;
  core::Array partials;
  bool down;
  std::array<Half, 2> halves;
  int columns;  ///< The tiles of weights.

  /// Whether the halves are the same rows of gate and up, not consecutive rows of one matrix.
  __host__ __device__ bool is_gated() const { return !down && layer.activation.gated; }
  __device__ int expert_of(int slot) const {
    return layer.subset.local(
        batch.ids.int_at(batch.top_k.quotient(slot), batch.top_k.remainder(slot)));
  }
  __device__ core::SlotFactors factors(int slot) const {
    return batch.factors(batch.top_k.quotient(slot), batch.top_k.remainder(slot));
  }
};

/// Element is float, or the bits of BF16. The padding spreads rows over the banks.
template <class Element>
struct Shared {
  static constexpr int kPitch = kStepCols + 16 / sizeof(Element);
  struct Step {
    Element weights[kTileOutputs][kPitch];
    Element rows[kTileRows][kPitch];
  };

  union {
    alignas(16) Step step;
    float sums[kTileRows][kTileOutputs + 4];
  };
  int slots[kTileRows];
};

template <class Element>
inline constexpr DType kElementType = std::is_same_v<Element, float> ? DType::fp32 : DType::bf16;

/// Writes the values of columns `col` to `col` + kRunCols, without a global scale, and with zeros
/// past the last.
template <int kMostBits, class Element>
__device__ __forceinline__ void expand_run(const Half& half, int expert, int row, int col,
                                           Element* target) {
  const core::Matrix& matrix = half.matrix;
  if (!half.whole_runs || col + kRunCols > matrix.cols) {
#pragma unroll 1
    for (int i = 0; i < kRunCols; ++i) {
      const float value = col + i < matrix.cols ? matrix.code(expert, row, col + i) *
                                                      matrix.scales.at(expert, row, col + i)
                                                : 0;
      core::store_float(target, kElementType<Element>, i, value);
    }
    return;
  }
  const int middle = col + kRunCols / 2;
  const float scales[2] = {matrix.scales.at(expert, row, col),
                           matrix.scales.at(expert, row, middle)};
  core::visit_format(matrix.format, [&]<class F>(F) {
    constexpr int kWordCols = 128 / F::kBits;
    constexpr int kWords = kRunCols / kWordCols;
    if constexpr (F::kBits <= kMostBits) {
      const float zeros[2] = {matrix.zero<F>(expert, row, col),
                              matrix.zero<F>(expert, row, middle)};
      uint4 words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        words[i] = reinterpret_cast<const uint4*>(matrix.row(expert, row))[col / kWordCols + i];
      }
#pragma unroll
      for (int first = 0; first < kRunCols; first += 8) {
        const float zero = zeros[2 * first / kRunCols];
        const float scale = scales[2 * first / kRunCols];
        Octet values;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[i] =
              (F::decode(reinterpret_cast<const std::uint8_t*>(words), first + i) - zero) * scale;
          if constexpr (std::is_same_v<Element, float>) target[first + i] = values[i];
        }
        if constexpr (!std::is_same_v<Element, float>) {
          *reinterpret_cast<uint4*>(target + first) = pack(values, DType::bf16);
        }
      }
    }
  });
}

/// A warp's sums: 16 weight rows of each half times every other 16 rows, as mma's fragments.
struct WarpTile {
  static constexpr int kBands = kTileRows / 32;

  int warp;
  float sums[kBands][2][2][4] = {};  ///< By band, eight rows, half and place in the fragment.

  __device__ int first_row(int band) const { return (2 * band + warp / 4) * 16; }
  __device__ int first_output(int half) const { return half * kHalfOutputs + warp % 4 * 16; }

  /// Calls visit(sum, its row, its output) for the first `rows` rows, and perhaps more.
  template <class Visit>
  __device__ __forceinline__ void for_each(int rows, Visit visit) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (first_row(band) >= rows) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        visit(sums[band][i / 8][i / 4 % 2][i % 4],
              first_row(band) + i / 8 * 8 + 2 * lane_in_quad() + i % 2,
              first_output(i / 4 % 2) + i / 2 % 2 * 8 + quad_index());
      }
    }
  }

  /// Floats are multiplied as TF32, whose fragments have one where BF16's have a pair.
  template <class Element>
  __device__ __forceinline__ void add(const Shared<Element>::Step& step, int rows) {
    constexpr int kWordCols = 16 / sizeof(Element);
    const int lane = lane_index();
#pragma unroll 1
    for (int col = 0; col < kStepCols; col += 2 * kWordCols) {
      std::uint32_t weights[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ldmatrix_x4(
            weights[half],
            shared_address(
                &step.weights[first_output(half) + lane % 16][col + lane / 16 * kWordCols]));
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (first_row(band) >= rows) continue;
        std::uint32_t inputs[4];
        ldmatrix_x4(inputs, shared_address(&step.rows[first_row(band) + lane / 16 * 8 + lane % 8]
                                                     [col + lane / 8 % 2 * kWordCols]));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float (&own)[4] = sums[band][i / 2][i % 2];
          if constexpr (std::is_same_v<Element, float>) {
            mma_tf32(own, weights[i % 2], round_to_tf32(inputs[i & 2]),
                     round_to_tf32(inputs[i | 1]));
          } else {
            mma_bf16(own, weights[i % 2], inputs[i & 2], inputs[i | 1]);
          }
        }
      }
    }
  }

  /// Without tensor cores, which keep too few bits.
  __device__ __forceinline__ void add_in_fp32(const Shared<float>::Step& step, int rows) {
#pragma unroll 2
    for (int col = 0; col < kStepCols; ++col) {
      for_each(rows, [&](float& sum, int row, int output) {
        sum += step.weights[output][col] * step.rows[row][col];
      });
    }
  }
};

/// Starts copying a step of the tile's rows.
template <class Element>
__device__ __forceinline__ void fetch_rows(const Params& params, Shared<Element>& shared, int rows,
                                           int col) {
  constexpr int kWordCols = 16 / sizeof(Element);
  constexpr int kRowLanes = kStepCols / kWordCols;
  const core::Array& source = params.down ? params.h : params.x;
  const int own = threadIdx.x % kRowLanes * kWordCols;
#pragma unroll 1
  for (int row = threadIdx.x / kRowLanes; row < rows; row += kThreads / kRowLanes) {
    const int slot = shared.slots[row];
    const int index = params.down ? slot : params.batch.top_k.quotient(slot);
    cp_async_16_zfill(shared_address(&shared.step.rows[row][own]),
                      static_cast<const Element*>(source.data) + source.index(index, 0) + col + own,
                      true);
  }
}

/// Applies global scales and biases to the sums, activates those of gate/up, and stores them.
template <class Element>
__device__ __forceinline__ void store_tile(const Params& params, const Shared<Element>& shared,
                                           int expert, int rows, int first_output) {
  const int width = params.is_gated() ? kHalfOutputs : kTileOutputs;
  const int own = threadIdx.x % width;
  const int output = first_output + own;
  const bool exists = output < params.halves[0].matrix.rows;
  const float bias = exists ? params.halves[0].matrix.bias_at(expert, output) : 0;
  const float up_bias = exists ? params.halves[1].matrix.bias_at(expert, output) : 0;
  const float scale = params.halves[0].matrix.global_scale_at(expert);
  const float up_scale = params.halves[1].matrix.global_scale_at(expert);
  const core::ExpertActivation activation = params.layer.activation.of(expert);
#pragma unroll 1
  for (int row = threadIdx.x / width; row < rows; row += kThreads / width) {
    const int slot = shared.slots[row];
    const float* sums = shared.sums[row];
    if (params.down) {
      params.partials.set(slot, output, sums[own] * scale + bias);
      continue;
    }
    const core::SlotFactors factors = params.factors(slot);
    const float value =
        activation(factors.preactivation(sums[own] * scale, bias),
                   factors.preactivation(sums[own | kHalfOutputs] * up_scale, up_bias));
    params.h.set(slot, output, exists ? value : 0);
  }
}

template <class Element, bool kMma>
__global__ void __launch_bounds__(kThreads, kMma ? 2 : 1)
    gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Element>*>(memory);
  pdl_wait_and_trigger();
#pragma unroll 1
  for (int item = blockIdx.x; item < params.tiles * params.columns; item += gridDim.x) {
    const int* slots = params.order + item / params.columns * kTileRows;
    const int slot = threadIdx.x < kTileRows ? slots[threadIdx.x] : -1;
    const int rows = __syncthreads_count(slot >= 0);  // The last item has been stored, too.
    if (rows == 0) return;
    if (slot >= 0) shared.slots[threadIdx.x] = slot;
    const int expert = params.expert_of(slots[0]);
    const int width = params.is_gated() ? kHalfOutputs : kTileOutputs;
    const int first_output = item % params.columns * width;
    const int own = threadIdx.x / 2;
    const int run = threadIdx.x % 2 * kRunCols;
    const Half& half = params.halves[warp_index() / 4];
    const int weight_row = min(first_output + own % width, half.matrix.rows - 1);

    WarpTile tile{warp_index()};
    __syncthreads();  // The slots are listed.
#pragma unroll 1
    for (int col = 0; col < half.matrix.cols; col += kStepCols) {
      fetch_rows(params, shared, rows, col);
      expand_run<kMma ? 16 : 32>(half, expert, weight_row, col + run,
                                 &shared.step.weights[own][run]);
      cp_async_wait_all();
      __syncthreads();  // The step is complete.
      if constexpr (kMma) {
        tile.add<Element>(shared.step, rows);
      } else {
        tile.add_in_fp32(shared.step, rows);
      }
      __syncthreads();  // It has been read.
    }
    tile.for_each(rows, [&](float sum, int row, int output) { shared.sums[row][output] = sum; });
    __syncthreads();  // The sums are complete.
    store_tile(params, shared, expert, rows, first_output);
  }
}

}  // namespace octomoe::cuda::general
