// Quantising whole rows to FP8 under a power of two, for four-bit weights. A warp takes a row, and
// reads it twice: for its largest value, and then from cache.
#include "cuda/ptx/pdl.cuh"
#include "cuda/rows/octet.cuh"
#include "cuda/runtime.h"
#include "cuda/sorted/params.h"

namespace octomoe::cuda::sorted {

namespace {

constexpr int kWarps = 4;
constexpr int kOctets = 4;
constexpr int kPieceCols = kOctets * kWarpOctetCols;

/// load(col, octets) is as load_octets. Calls store(col, codes) for each octet before `cols`, and
/// returns the scale.
template <class Load, class Store>
__device__ __forceinline__ float quantize_row(Format weights, int cols, float nudge, Load load,
                                              Store store) {
  const int first = lane_index() * 8;
  Octet octets[kOctets];
  float largest = 0;
#pragma unroll 2
  for (int piece = 0; piece < cols; piece += kPieceCols) {
    load(piece + first, octets);
#pragma unroll
    for (int i = 0; i < kOctets * 8; ++i) largest = fmaxf(largest, fabsf(octets[i / 8][i % 8]));
  }
  const float scale = core::activation_scale(weights, max_over_lanes<kWarp>(largest));
  const float factor = core::fp8_inverse_scale(scale) * nudge;
#pragma unroll 1
  for (int piece = 0; piece < cols; piece += kPieceCols) {
    if (cols > kPieceCols) load(piece + first, octets);
    __syncwarp();  // The codes may replace the values.
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int col = piece + first + i * kWarpOctetCols;
      if (col < cols) store(col, to_codes<Format::fp8>(octets[i], factor));
    }
  }
  return scale;
}

struct RowParams : Params {
  ColumnOrder order;
};

/// A warp takes a token, or with x in sorted order a slot.
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    quantize_x_kernel(const __grid_constant__ RowParams params) {
  const core::Batch& batch = params.batch;
  const Activations& target = params.buffers.x;
  const bool sorted = params.buffers.x_is_sorted;
  const int hidden = params.layer.hidden();
  pdl_wait_and_trigger();
  for_each_by_warp(sorted ? batch.slots() : batch.tokens, [&](int index) {
    const int token = sorted ? batch.top_k.quotient(index) : index;
    if (token >= batch.live()) return;
    const int row = sorted ? params.buffers.slot_rows[index] : token;
    if (row < 0) return;
    const core::Rows source = batch.x.from_row(token);
    const auto load = [&](int col, Octet(&octets)[kOctets]) {
      load_octets(source.values, 0, col, hidden, octets);
#pragma unroll
      for (int i = 0; i < kOctets && source.scales; ++i) {
        const float given =
            source.scales.at(0, min(col + i * kWarpOctetCols, hidden - 1) / kStepCols);
#pragma unroll
        for (float& value : octets[i]) value *= given;
      }
    };
    const auto store = [&](int col, uint2 codes) {
      auto* words = reinterpret_cast<std::uint32_t*>(target.codes + row * target.stride +
                                                     params.order.place(col));
      words[0] = codes.x, words[4] = codes.y;
    };
    const float scale =
        quantize_row(params.arithmetic.weights, core::round_up(hidden, kStepCols), 1, load, store);
    if (lane_index() == 0) target.scales[row] = scale;
  });
}

/// h is in order already. It was cut short to BF16, not rounded, so with a nudge away from zero its
/// codes are those of the FP32 values.
__global__ void __launch_bounds__(kWarps* kWarp, 6)
    quantize_h_kernel(const __grid_constant__ Params params) {
  const Activations& h = params.buffers.h;
  const int cols = core::round_up(params.layer.intermediate(), kStepCols);
  const int tiles = params.buffers.counters->tiles;
  const TileOwner last = tiles > 0 ? params.buffers.tiles[tiles - 1] : TileOwner{};
  pdl_wait_and_trigger();
  for_each_by_warp(last.first_row + last.rows, [&](int row) {
    std::uint8_t* start = h.codes + row * h.stride;
    const auto load = [&](int col, Octet(&octets)[kOctets]) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const int own = col + i * kWarpOctetCols;
        unpack(own < cols ? reinterpret_cast<const uint4*>(start)[own / 8] : uint4{}, DType::bf16,
               octets[i]);
      }
    };
    const auto store = [&](int col, uint2 codes) {
      reinterpret_cast<uint2*>(start)[col / 8] = codes;
    };
    const float scale = quantize_row(params.arithmetic.weights, cols, 1 + 0x1p-10F, load, store);
    if (lane_index() == 0) h.scales[row] = scale;
  });
}

}  // namespace

void quantize_x(const Queue& queue, const Params& params) {
  const int rows = params.buffers.x_is_sorted ? params.batch.slots() : params.batch.tokens;
  queue.launch_with_pdl(quantize_x_kernel, {core::ceil_div(rows, kWarps), kWarps * kWarp},
                        RowParams{params, params.arithmetic.order()});
}

void quantize_h(const Queue& queue, const Params& params) {
  queue.launch_with_pdl(quantize_h_kernel,
                        {core::ceil_div(params.batch.slots(), kWarps), kWarps * kWarp}, params);
}

}  // namespace octomoe::cuda::sorted
