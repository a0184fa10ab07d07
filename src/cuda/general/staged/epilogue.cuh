// Storing a finished tile from registers. For each row a lane has two neighbouring features of a
// gated layer, and otherwise four neighbouring outputs, so a warp writes whole sectors.
#pragma once

#include "cuda/formats/codec.cuh"
#include "cuda/general/staged/sums.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/ptxas.cuh"

namespace octomoe::cuda::general::staged {

/// Registers cannot be indexed, so this branches.
template <int kFirst, int kCount, int kSlices>
__device__ __forceinline__ SliceSums pick(const SliceSums (&slices)[kSlices], int index) {
  if constexpr (kCount == 1) {
    SliceSums slice = slices[kFirst];
    pin(slice.values[0]), pin(slice.values[1]);
    return slice;
  } else {
    if (index < kFirst + kCount / 2) return pick<kFirst, kCount / 2>(slices, index);
    return pick<kFirst + kCount / 2, kCount - kCount / 2>(slices, index);
  }
}

/// For one set of `Sums`, with weights of format F.
template <class F, class Sums>
class Epilogue {
  static constexpr int kSlices = Sums::kSlices;

 public:
  /// `slots` are the item's, and `rests` are what its sums still lack of their scales.
  __device__ __forceinline__ Epilogue(const Params& params, const Item& item, int set,
                                      const int* slots, const float (&rests)[kOwnRows])
      : params_(params),
        tile_(item.tile),
        slots_(slots + Sums::first_row() + 2 * (thread() % 4)),
        col_(item.target_col(params, Sums::place(set))) {
    const int first = item.weight_row(params, Sums::place(set));
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const core::Matrix& matrix = params.halves[own / 2];
      const int row = first + rows_on(params, own);
      exists_[own] = row < matrix.rows;
      scales_[own] = rests[own] * (HasGlobalScale<F> ? matrix.global_scale_at(tile_.expert()) : 1);
      biases_[own] = matrix.bias_at(tile_.expert(), min(row, matrix.rows - 1));
    }
  }

  __device__ __forceinline__ void store(SliceSums (&slices)[kSlices]) const {
    if (params_.down) {
      return for_each_row(slices, [&](int slot, auto value) {
        store_four(slot, value(0), value(1), value(2), value(3));
      });
    }
    core::ExpertActivation activation = params_.activation.of(tile_.expert());
    if (activation.kind != ActivationKind::silu || !activation.gated ||
        params_.batch.weight_on != WeightOn::output) {
      return store_any(slices, activation);
    }
    // As constants, these leave no branches.
    activation.kind = ActivationKind::silu, activation.gated = true, activation.up_cap = INFINITY;
    for_each_row(slices, [&](int slot, auto value) {
      store_two(slot, exists_[0] ? activation(value(0), value(2)) : 0,
                exists_[1] ? activation(value(1), value(3)) : 0);
    });
  }

 private:
  /// Calls visit(a row's slot or -1, its values as a function of `own`).
  template <class Visit>
  __device__ __forceinline__ void for_each_row(SliceSums (&slices)[kSlices], Visit visit) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice % 2 == 0 && Sums::slice_start(slice) >= tile_.rows()) break;
      const int2 slots = *reinterpret_cast<const int2*>(slots_ + Sums::slice_start(slice));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        visit(row == 0 ? slots.x : slots.y,
              [&](int own) { return slices[slice].at(row, own) * scales_[own] + biases_[own]; });
      }
    }
  }

  /// Any activation, in rolled loops, since some are long.
  __device__ __forceinline__ void store_any(const SliceSums (&slices)[kSlices],
                                            const core::ExpertActivation& activation) const {
    const core::Batch& batch = params_.batch;
#pragma unroll 1
    for (int index = 0; index < 2 * kSlices && Sums::slice_start(index / 2) < tile_.rows();
         ++index) {
      SliceSums slice = pick<0, kSlices>(slices, index / 2);
      const int slot = slots_[Sums::slice_start(index / 2) + index % 2];
      core::SlotFactors factors = core::slot_factors(WeightOn::output, 1);
      if (slot >= 0 && batch.weight_on != WeightOn::output)
        factors = batch.factors(batch.top_k.quotient(slot), batch.top_k.remainder(slot));
      float values[kOwnRows];
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        const float sum = index % 2 == 0 ? slice.at(0, own) : slice.at(1, own);
        values[own] = factors.preactivation(sum * scales_[own], biases_[own]);
      }
#pragma unroll 1
      for (int half = 0; half < (activation.gated ? 1 : 2); ++half) {
        float results[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float result = activation(half == 0 ? values[i] : values[2 + i], values[2 + i]);
          results[i] = (half == 0 ? exists_[i] : exists_[2 + i]) ? result : 0;
        }
        store_two(slot, results[0], results[1], 2 * half);
      }
    }
  }

  __device__ __forceinline__ bool is_wanted(int slot) const {
    return slot >= 0 && col_ < static_cast<int>(params_.target.row_stride);
  }
  __device__ __forceinline__ std::uint16_t* address(unsigned slot) const {
    return static_cast<std::uint16_t*>(params_.target.data) + col_ +
           std::uint64_t{slot} * static_cast<unsigned>(params_.target.row_stride);
  }
  __device__ __forceinline__ void store_two(int slot, float a, float b, int skipped = 0) const {
    store_if(is_wanted(slot), address(slot) + skipped, pack_bf16(a, b));
  }
  __device__ __forceinline__ void store_four(int slot, float a, float b, float c, float d) const {
    store_if(is_wanted(slot), address(slot), make_uint2(pack_bf16(a, b), pack_bf16(c, d)),
             cache_policy(Evict::normal));
  }

  const Params& params_;
  SortedTile tile_;
  const int* slots_;
  int col_;
  bool exists_[kOwnRows];
  float scales_[kOwnRows];
  float biases_[kOwnRows];
};

}  // namespace octomoe::cuda::general::staged
