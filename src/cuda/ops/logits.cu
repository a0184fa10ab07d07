// What comes before the routing, in one launch:
//
//   logits = x * router^T + bias
//   h      = act(x * shared.gate^T, x * shared.up^T)     and the logit of the shared expert's
//   weight
//
// With few tokens latency is the limit, since the routed experts cannot start before this ends. So
// the work is spread thinly, in folded tiles: see dense.cuh. Tiles that are not folded give the
// same bits whatever their size.
#include <algorithm>

#include "cuda/formats/lane_scales.h"
#include "cuda/ops/dense.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ptx/constant.cuh"
#include "cuda/ptx/pdl.cuh"

namespace octomoe::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMaxFoldShift = 2;

/// With no more, a block leaves room on its multiprocessor for one of the decode kernels'.
constexpr int kThinRegisters = 112;

/// Each block reads its operands for itself. On an H100 that takes longer than cuBLAS's BF16
/// product with more multiply-adds in all than this, or with more of x for one block.
constexpr std::int64_t kMaxProducts = std::int64_t{1} << 26U;
constexpr std::int64_t kMaxTileValues = std::int64_t{1} << 16U;

/// A product's tiles. Each of their sets has side() rows, and each group as many tokens.
struct Tiling {
  int fold_shift;
  int row_tiles;
  int tiles;

  Tiling(int rows, int tokens, int sets, int groups, int shift)
      : fold_shift(shift),
        row_tiles(core::ceil_div(rows, sets * side())),
        tiles(row_tiles * core::ceil_div(tokens, groups * side())) {}

  __host__ __device__ int side() const { return 8 >> fold_shift; }
  /// Which of a set's rows, and of a group's tokens, this lane has.
  __device__ int own() const { return quad_index() >> fold_shift; }
  __device__ int fold() const { return quad_index() & (1 << fold_shift) - 1; }
};

struct RouterParams {
  core::Projection job;
  Tiling tiling;
};

struct BlockParams {
  RouterParams router;
  RouterParams shared_gate;
  Tiling tiling;  ///< A tile's sets are the same features of gate and of up.
  core::Matrix halves[2];
  core::LayerActivation activation;
  std::uint16_t* h;
};

/// Multiplies a tile and adds up its shares in order. It then calls use(token, row, sums) for each
/// token and each row of the even sets, with that row's sum and that of its twin in the next set.
template <class F, int kSets, int kGroups, int kDepth, class Use>
__device__ __forceinline__ void multiply(const Tiling& tiling, const DenseRow (&rows)[kSets],
                                         const void* const (&tokens)[kGroups], int cols, Use use) {
  constexpr int kPairs = kSets / 2 * kGroups * 64;
  extern __shared__ float2 sums[];
  const int warp = warp_index();
  const int shift = tiling.fold_shift;
  DenseTile<F, kSets, kGroups, kDepth> tile;
  tile.multiply(rows, tokens, cols, (warp << shift) + tiling.fold(), kWarps << shift);
#pragma unroll
  for (int i = 0; i < kSets * kGroups; ++i) {
    const int part = i / 2;
    const int set = part / kGroups * 2;
    sums[warp * kPairs + part * 64 + (2 * lane_in_quad() + i % 2) * 8 + quad_index()] = {
        tile.sum(set, part % kGroups, i % 2), tile.sum(set + 1, part % kGroups, i % 2)};
  }
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < kPairs; index += kThreads) {
    // A fold's sums lie on a diagonal, from where the first fold's are.
    if (((index | index / 8) & (1 << shift) - 1) != 0) continue;
    float2 sum = {};
#pragma unroll 1
    for (int fold = 0; fold < 1 << shift; ++fold) {
#pragma unroll
      for (int from = 0; from < kWarps; ++from) {
        const float2 term = sums[from * kPairs + index + 9 * fold];
        sum.x += term.x, sum.y += term.y;
      }
    }
    const int part = index / 64;
    use(part % kGroups * tiling.side() + (index / 8 % 8 >> shift),
        part / kGroups * 2 * tiling.side() + (index % 8 >> shift), sum);
  }
}

/// The lanes that have a weight row bring it into L2.
__device__ __forceinline__ void prefetch_own(const Tiling& tiling, const DenseRow& row, int bytes) {
  const int lanes = 4 << tiling.fold_shift;
  prefetch_row(row.codes, bytes, threadIdx.x / kWarp * lanes + (lane_index() & lanes - 1),
               kWarps * lanes);
}

/// Rows and tokens past the end repeat the last, and their sums are dropped.
template <class F, int kSets, int kGroups, int kDepth>
__device__ __forceinline__ void project_tile(const RouterParams& params, int tile) {
  const auto& [job, tiling] = params;
  const int side = tiling.side();
  const int first_row = tile % tiling.row_tiles * kSets * side;
  const int first_token = tile / tiling.row_tiles * kGroups * side;
  DenseRow rows[kSets];
  const void* tokens[kGroups];
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    rows[set] = {job.weight.address(min(first_row + set * side + tiling.own(), job.experts - 1))};
    if (kGroups == 1) prefetch_own(tiling, rows[set], job.hidden * F::kBits / 8);
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    tokens[group] = job.x.address(min(first_token + group * side + tiling.own(), job.tokens - 1));
  if (job.bias) prefetch_line(job.bias.address(first_row));
  pdl_wait_and_trigger();
  multiply<F, kSets, kGroups, kDepth>(
      tiling, rows, tokens, job.hidden, [&](int token, int row, float2 sums) {
        token += first_token, row += first_row;
#pragma unroll 1
        for (int set = 0; set < 2; ++set, row += side, sums.x = sums.y) {
          if (token >= job.tokens || row >= job.experts) return;
          job.logits.set(token, row, job.bias ? sums.x + job.bias.at(row) : sums.x);
        }
      });
}

template <class F>
__device__ __forceinline__ void activate_tile(const BlockParams& params, int tile) {
  const core::Projection& job = params.router.job;
  const Tiling& tiling = params.tiling;
  const int features = params.halves[0].rows;
  const int first_feature = tile % tiling.row_tiles * tiling.side();
  const int first_token = tile / tiling.row_tiles * tiling.side();
  const int own = min(first_feature + tiling.own(), features - 1);
  DenseRow rows[2];
#pragma unroll
  for (int set = 0; set < 2; ++set) {
    const core::Matrix& matrix = params.halves[set];
    rows[set] = {matrix.row(0, own), &matrix, own};
    prefetch_own(tiling, rows[set], job.hidden / 8 * F::kBits);
    if (!F::kScaled) continue;
    const int col = (threadIdx.x / kWarp * 4 + lane_in_quad()) * (job.hidden / (4 * kWarps));
    prefetch_line(static_cast<const char*>(matrix.scales.data) +
                  matrix.scales.index(0, own, col) * core::size_bytes(matrix.scales.dtype));
  }
  const void* const tokens[] = {job.x.address(min(first_token + tiling.own(), job.tokens - 1))};
  pdl_wait_and_trigger();
  multiply<F, 2, 1,
           F::kBits == 16              ? 7
           : F::kFormat == Format::fp8 ? 4
                                       : 2>(
      tiling, rows, tokens, job.hidden, [&](int token, int feature, float2 sums) {
        token += first_token, feature += first_feature;
        if (token >= job.tokens || feature >= features) return;
        params.h[token * features + feature] = core::float_to_bf16(
            params.activation.of(0)(sums.x + params.halves[0].bias_at(0, feature),
                                    sums.y + params.halves[1].bias_at(0, feature)));
      });
}

template <class F>
inline constexpr int kThinDepth = F::kBits == 32 ? 4 : 7;

template <class F, int kSets, int kGroups, int kDepth>
__global__ void __maxnreg__(kGroups == 1 ? kThinRegisters : 255)
    logits_kernel(const __grid_constant__ RouterParams params) {
  warm_up_parameters<sizeof(params)>(&params, kWarps);
  project_tile<F, kSets, kGroups, kDepth>(params, blockIdx.x);
}

template <int kFp32Depth, int kBf16Depth>
__device__ __forceinline__ void project_either(const RouterParams& params, int tile) {
  if (params.job.weight.dtype == DType::fp32)
    return project_tile<core::Fp32, 2, 1, kFp32Depth>(params, tile);
  project_tile<core::Bf16, 2, 1, kBf16Depth>(params, tile);
}

/// F is the shared expert's format. Only Hopper's decode kernels go on from it.
template <class F>
__global__ void __maxnreg__(kThinRegisters)
    block_kernel(const __grid_constant__ BlockParams params) {
#if __CUDA_ARCH__ >= 900
  warm_up_parameters<sizeof(params)>(&params, kWarps);
  const int tile = blockIdx.x;
  const int router_tiles = params.router.tiling.tiles;
  const int projected = router_tiles + params.shared_gate.tiling.tiles;
  if (tile >= projected) return activate_tile<F>(params, tile - projected);
  if (tile >= router_tiles) return project_either<2, 2>(params.shared_gate, tile - router_tiles);
  project_either<kThinDepth<core::Fp32>, kThinDepth<core::Bf16>>(params.router, tile);
#endif
}

/// The most folded thin tiles that are at most `most`, or else plain ones.
Tiling thin_tiling(int rows, int tokens, int sets, int most) {
  int shift = kMaxFoldShift;
  while (shift > 0 && Tiling(rows, tokens, sets, 1, shift).tiles > most) --shift;
  return {rows, tokens, sets, 1, shift};
}

/// It is the same in a block, so that the logits are too.
RouterParams thin(const Queue& queue, const core::Projection& job) {
  const int most = job.batch_invariant ? 0 : queue.sms() / (job.tokens <= 8 ? 2 : 1);
  return {job, thin_tiling(job.experts, job.tokens, 2, most)};
}

constexpr std::size_t sums_bytes(int sets, int groups) {
  return kWarps * sets * groups * 64 * sizeof(float);
}

template <class F, int kSets, int kGroups, int kDepth>
void launch(const Queue& queue, const RouterParams& params) {
  queue.launch_with_pdl(logits_kernel<F, kSets, kGroups, kDepth>,
                        {params.tiling.tiles, kThreads, sums_bytes(kSets, kGroups)}, params);
}

/// Larger tiles read less in all, but each takes longer.
template <class F>
void project(const Queue& queue, const core::Projection& job) {
  const auto suit = [&](int sets, int groups) {
    return std::int64_t{core::ceil_div(job.experts, 8 * sets)} *
               core::ceil_div(job.tokens, 8 * groups) <=
           2 * queue.sms();
  };
  if (job.tokens <= core::kMaxBlockTokens || suit(2, 1))
    return launch<F, 2, 1, kThinDepth<F>>(queue, thin(queue, job));
  if (suit(2, 4)) return launch<F, 2, 4, 4>(queue, {job, {job.experts, job.tokens, 2, 4, 0}});
  launch<F, 4, 8, 2>(queue, {job, {job.experts, job.tokens, 4, 8, 0}});
}

bool has_whole_words(const core::Array& array) {
  return array.col_stride == 1 && array.is_aligned(sizeof(uint4));
}

}  // namespace

bool projects(const core::Projection& job) {
  return job.x.dtype == DType::bf16 && has_whole_words(job.x) && job.hidden % 8 == 0 &&
         (job.weight.dtype == DType::bf16 || job.weight.dtype == DType::fp32) &&
         has_whole_words(job.weight);
}

bool try_project(const Queue& queue, const core::Projection& job) {
  const bool is_small = std::int64_t{job.tokens} * job.experts * job.hidden <= kMaxProducts &&
                        std::int64_t{std::min(job.tokens, 16)} * job.hidden <= kMaxTileValues;
  if (!projects(job) || !(is_small || job.at_any_size)) return false;
  (job.weight.dtype == DType::fp32 ? project<core::Fp32> : project<core::Bf16>)(queue, job);
  return true;
}

void project_block(const Queue& queue, const core::Block& block) {
  const core::Layer& shared = *block.shared;
  const RouterParams router = thin(queue, block.router);
  const RouterParams gate = thin(queue, block.shared_gate);
  const int projected = router.tiling.tiles + gate.tiling.tiles;
  const Tiling tiling =
      thin_tiling(shared.intermediate(), block.router.tokens, 1, queue.sms() - projected);
  const BlockParams params{router,
                           gate,
                           tiling,
                           {with_lane_scales(shared.gate), with_lane_scales(shared.up)},
                           shared.activation,
                           block.h};
  core::visit_format(shared.gate.format, [&]<class F>(F) {
    if constexpr (F::kBits < 16 || F::kFormat == Format::bf16) {
      queue.launch_with_pdl(block_kernel<F>, {projected + tiling.tiles, kThreads, sums_bytes(2, 1)},
                            params);
    }
  });
}

}  // namespace octomoe::cuda
