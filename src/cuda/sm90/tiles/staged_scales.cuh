// The scales of four-bit weights, brought by the loader warps in the room that a tile of few rows
// leaves in its stage. That spares the math warps a third of their instructions.
//
// A weight row has 32 bytes there, for the aligned words that hold its run of scales.
#pragma once

#include "cuda/sm90/tiles/own_scales.cuh"

namespace octomoe::cuda::sm90 {

/// Where the words of the tile's weight row start. Add a byte's place by XOR: every other four rows
/// swap halves, which spreads the banks.
__device__ __forceinline__ unsigned staged_row(unsigned row) {
  return Stage::doubled_panel(row / 64) + kMaxStagedRows * kPanelBytes + row % 64 * 32 +
         row / 4 % 2 * 16;
}

/// One warp starts copying the scales of half a tile, from `taken` bytes into each row. A quad
/// copies every eighth row, and those are all aligned alike.
__device__ __forceinline__ void stage_scales(const ScaleRuns& runs, Stage& stage, int half,
                                             int expert, int first_row, unsigned taken) {
  constexpr int kPasses = kHalfOutputs / 8;
  const unsigned run = runs.offset(expert, first_row + quad_index()) + taken;
  const unsigned end = run % 4 + min(max(runs.stage_bytes, runs.size), runs.row_bytes - taken);
  const unsigned stride = 8 * runs.row_stride;
#pragma unroll 1
  for (unsigned at = 4 * lane_in_quad(); at < end; at += 16) {
    const unsigned word = run / 4 * 4 + at;
    const std::uint32_t target =
        shared_address(stage.bytes) + (staged_row(half * kHalfOutputs + quad_index()) ^ at);
    const auto place = [&](int pass) { return target + staged_row(8 * pass) - staged_row(0); };
    const std::uint8_t* source = runs.data + word;
    asm("" : "+l"(source));  // Or each address takes another addition.
    if (word + (kPasses - 1) * stride < runs.end) [[likely]] {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += stride) cp_async_4(place(pass), source);
      continue;
    }
#pragma unroll 1
    for (int pass = 0; word + pass * stride < runs.end; ++pass, source += stride) {
      cp_async_4(place(pass), source);
    }
  }
}

/// The same as OwnScales, for two steps and no zero points. Rows past the matrix get anything.
template <class F>
class StagedScales {
 public:
  template <class TileRow>
  __device__ __forceinline__ StagedScales(const Start& start, TileRow tile_row) {
    const Operand& operand = half_operand(start.params, start.phase, 0);
    const ScaleRuns& runs = operand.scale_runs;
    type_ = scale_type_of<F>(operand.matrix.scales.dtype);
    stage_bytes_ = runs.stage_bytes;
    last_ = runs.row_bytes - runs.size;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      places_[i] = (4 * i + lane_in_quad()) * runs.stage_bytes / 8 & -runs.size;
      leads_[i] = half_operand(start.params, start.phase, i)
                      .scale_runs.offset(start.item.expert, quad_index()) %
                  4;
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) rows_[i] = staged_row(tile_row(i));
  }

  template <class Rescale>
  __device__ __forceinline__ void take(const Stage& stage,
                                       Expander<F, false> (&expanders)[2][kOwnRows],
                                       Rescale rescale) {
    std::uint32_t bits[2 * kOwnRows];
    with_scale_bits(type_, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < 2 * kOwnRows; ++i) {
        const unsigned place = leads_[i % kOwnRows / 2] + min(places_[i / kOwnRows], last_);
        bits[i] = *reinterpret_cast<const Bits*>(stage.bytes + (rows_[i % kOwnRows] ^ place));
      }
    });
    last_ -= stage_bytes_;
    lifts_.convert(bits, type_, rescale);
#pragma unroll
    for (int i = 0; i < 2 * kOwnRows; ++i) {
      expanders[i / kOwnRows][i % kOwnRows] = {bits[i], F::kZero};
    }
  }

  __device__ __forceinline__ float rest(int i) const { return lifts_.rest(i); }

 private:
  DType type_;
  unsigned stage_bytes_;
  unsigned last_;       ///< The place of a row's last scale, from this stage's first.
  unsigned places_[2];  ///< Of the lane's scale in each step.
  unsigned leads_[2];   ///< The bytes before the run, in each set.
  unsigned rows_[kOwnRows];
  Lifts<F, kOwnRows> lifts_;
};

}  // namespace octomoe::cuda::sm90
