// The GPU planner, on descriptions alone. Nothing here needs a GPU, or even CUDA.
#include "cuda/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "cuda/formats/lane_scales.h"
#include "cuda/general/plan.h"
#include "cuda/sm90/plan.h"
#include "cuda/sm90/schedule.h"
#include "cuda/sm90/stage_layout.h"

namespace octomoe::cuda {
namespace {

constexpr Gpu kH100{Arch::sm90, 132, 227 << 10, 50 << 20, 3.35e12};
constexpr Gpu kH200{Arch::sm90, 132, 227 << 10, 50 << 20, 4.8e12};
constexpr Gpu kA100{Arch::sm80, 108, 163 << 10, 40 << 20, 2e12};
constexpr Gpu kRtx4090{Arch::sm80, 128, kSm80SharedBytes, 72 << 20, 1e12};
constexpr int kExperts = 128;
constexpr int kTopK = 8;

/// The planner looks at addresses, but never at what is there.
alignas(256) constexpr std::array<std::uint8_t, 16> kMemory{};

struct Storage {
  Format format;
  DType scale_type;
  int block_rows;
  int block_cols;
  bool zeros = false;
  int scale_offset_bytes = 0;
};

constexpr Storage kFp8{Format::fp8, DType::fp32, 128, 128};
constexpr Storage kMxfp8{Format::fp8, DType::e8m0, 1, 32};
constexpr Storage kMxfp4{Format::mxfp4, DType::e8m0, 1, 32};
constexpr Storage kNvfp4{Format::nvfp4, DType::fp8, 1, 16};
constexpr Storage kInt4{Format::int4, DType::bf16, 1, 32};
constexpr Storage kW4a8{Format::int4, DType::bf16, 1, 128};
constexpr Storage kAwq{Format::int4, DType::fp16, 1, 128, true};

core::Matrix matrix_of(const Storage& storage, int rows, int cols) {
  const std::int64_t blocks = core::ceil_div(cols, storage.block_cols);
  core::Matrix matrix;
  matrix.data = kMemory.data();
  matrix.row_stride_bytes = cols * core::facts_of(storage.format).bits / 8;
  matrix.expert_stride_bytes = rows * matrix.row_stride_bytes;
  matrix.rows = rows;
  matrix.cols = cols;
  matrix.format = storage.format;
  matrix.scales = {.data = &kMemory.at(storage.scale_offset_bytes),
                   .expert_stride = core::ceil_div(rows, storage.block_rows) * blocks,
                   .row_stride = blocks,
                   .col_stride = 1,
                   .block_rows = storage.block_rows,
                   .block_cols = storage.block_cols,
                   .dtype = storage.scale_type};
  if (storage.zeros) matrix.zeros = {kMemory.data(), rows * blocks, blocks, 1};
  return matrix;
}

core::Layer layer_of(const Storage& storage, Precision precision, int hidden = 2048,
                     int intermediate = 768) {
  core::Layer layer;
  layer.gate = layer.up = matrix_of(storage, intermediate, hidden);
  layer.down = matrix_of(storage, hidden, intermediate);
  layer.subset.total = layer.subset.count = kExperts;
  layer.precision = precision;
  return layer;
}

std::string planned(const core::Layer& layer, int tokens, const Gpu& gpu = kH100) {
  const core::Choice choice = plan(layer, gpu, tokens, kTopK, {});
  return std::string(choice.kernel) + (choice.precision == Precision::a8 ? " a8" : " a16");
}

TEST(GpuPlan, EveryFormatHasAFastKernelForFewTokensAndForMany) {
  for (const Storage& storage : {kFp8, kMxfp8, kMxfp4, kNvfp4, kInt4, kW4a8, kAwq}) {
    const core::Layer layer = layer_of(storage, Precision::a16);
    EXPECT_EQ(planned(layer, 1), "decode_mma a16");
    EXPECT_EQ(planned(layer, 4096), "sm90_wgmma a16");
    for (const Gpu& gpu : {kA100, kRtx4090}) {
      EXPECT_EQ(planned(layer, 1, gpu), "decode_mma a16");
      EXPECT_EQ(planned(layer, 4096, gpu), "sm80_mma a16");
    }
  }
}

TEST(GpuPlan, OtherGpusRoundActivationsOnlyWhenTheyMust) {
  for (const Precision precision : {Precision::automatic, Precision::fast})
    EXPECT_EQ(planned(layer_of(kFp8, precision), 4096, kRtx4090), "sm80_mma a16");
  EXPECT_EQ(planned(layer_of(kFp8, Precision::a8), 1, kRtx4090), "general_fp32 a8");
}

TEST(GpuPlan, OtherGpusNameWhatKeepsALayerOnThePlainKernel) {
  const core::Choice choice = plan(layer_of(kFp8, Precision::a16, 130), kRtx4090, 4096, kTopK, {});
  EXPECT_STREQ(choice.kernel, "general_mma");
  EXPECT_NE(std::string(choice.reason).find("aligned words"), std::string::npos);
}

TEST(GpuPlan, BatchInvarianceKeepsOneKernelOnOtherGpus) {
  core::Layer layer = layer_of(kMxfp4, Precision::a16);
  layer.batch_invariant = true;
  for (const int tokens : {1, 4096}) EXPECT_EQ(planned(layer, tokens, kRtx4090), "sm80_mma a16");
}

TEST(GpuPlan, BatchInvarianceDecodesWhereTheBitsAreTheSame) {
  const auto for_one_token = [](const Storage& storage) {
    core::Layer layer = layer_of(storage, Precision::automatic);
    layer.batch_invariant = true;
    return planned(layer, 1);
  };
  for (const Storage& storage : {kFp8, kMxfp4, kNvfp4, kInt4, kAwq})
    EXPECT_EQ(for_one_token(storage), "decode_mma a16");
  EXPECT_EQ(for_one_token(kMxfp8), "sm90_wgmma a16");
}

TEST(GpuPlan, OnlyLongBatchesOfNarrowExpertsPackTheirPartialResults) {
  const auto packs = [](const core::Layer& layer, Format activations, int tokens) {
    const std::int64_t slots = std::int64_t{tokens} * kTopK;
    return sm90::choose(layer, {Format::fp8, activations}, kH100, slots, {}).packed;
  };
  core::Layer narrow = layer_of(kFp8, Precision::automatic, 7168, 256);
  EXPECT_TRUE(packs(narrow, Format::fp8, 4096));
  EXPECT_FALSE(packs(narrow, Format::fp8, 1024));
  EXPECT_FALSE(packs(narrow, Format::bf16, 4096));
  EXPECT_FALSE(packs(layer_of(kFp8, Precision::automatic, 7168, 2048), Format::fp8, 16384));
  narrow.batch_invariant = true;
  EXPECT_FALSE(packs(narrow, Format::fp8, 16384));
}

TEST(GpuPlan, FourBitWeightsGet8BitActivationsOnlyWhenAsked) {
  EXPECT_EQ(planned(layer_of(kFp8, Precision::automatic), 4096), "sm90_wgmma a8");
  for (const Storage& storage : {kMxfp4, kW4a8}) {
    EXPECT_EQ(planned(layer_of(storage, Precision::automatic), 4096), "sm90_wgmma a16");
    EXPECT_EQ(planned(layer_of(storage, Precision::fast), 16384), "sm90_wgmma a8");
    EXPECT_EQ(planned(layer_of(storage, Precision::fast), 256), "sm90_wgmma a16");
    EXPECT_EQ(planned(layer_of(storage, Precision::fast), 1), "decode_mma a16");
  }
}

TEST(GpuPlan, SlowerMemoryLeavesTimeToExpandFourBitWeights) {
  const core::Layer layer = layer_of(kInt4, Precision::automatic);
  EXPECT_EQ(planned(layer, 16, kH100), "decode_mma a16");
  EXPECT_EQ(planned(layer, 16, kH200), "sm90_wgmma a16");

  core::Layer narrow = layer_of(kInt4, Precision::automatic, 7168, 256);
  narrow.subset.total = narrow.subset.count = 384;
  const auto has_bands = [&](const Gpu& gpu, int tokens) {
    return plan(narrow, gpu, tokens, kTopK, {}).tuning.combine_early;
  };
  EXPECT_EQ(has_bands(kH100, 256), true);
  EXPECT_EQ(has_bands(kH100, 1024), false);
  EXPECT_EQ(has_bands(kH200, 256), false);
}

TEST(GpuPlan, FastRoundsNothingWhereTheProductsWouldStillBeBf16) {
  for (const Storage& storage : {kMxfp8, kInt4, kAwq}) {
    EXPECT_EQ(planned(layer_of(storage, Precision::fast), 4096), "sm90_wgmma a16");
    const core::Layer asked = layer_of(storage, Precision::a8);
    EXPECT_EQ(planned(asked, 4096), "sm90_wgmma a8");
    EXPECT_EQ(sm90::arithmetic_of(asked, Precision::a8).activations, Format::bf16);
  }
  EXPECT_EQ(planned(layer_of(kNvfp4, Precision::fast), 4096), "sm90_wgmma a16");
}

TEST(GpuPlan, ScalesThatTheFastKernelsCannotReadAreNamed) {
  Storage odd = kNvfp4;
  odd.scale_offset_bytes = 1;
  const core::Choice choice = plan(layer_of(odd, Precision::a16), kH100, 1, kTopK, {});
  EXPECT_STREQ(choice.kernel, "general_mma");
  EXPECT_NE(std::string(choice.reason).find("NVFP4 scales"), std::string::npos);
}

TEST(GpuPlan, AWorkspaceServesEverySmallerBatch) {
  for (const Storage& storage : {kFp8, kMxfp4, kInt4}) {
    const core::Layer layer = layer_of(storage, Precision::fast);
    std::size_t before = 0;
    for (int tokens = 1; tokens < 1 << 20; tokens += tokens / 2 + 1) {
      const std::size_t bytes = workspace_bytes(layer, kH100, tokens, kTopK);
      EXPECT_GE(bytes, before) << tokens;
      before = bytes;
    }
  }
}

TEST(GpuPlan, TheOrderHasRoomForTheStagedTiles) {
  core::Layer layer = layer_of(kFp8, Precision::a16, 128, 128);
  for (const int experts : {1, 2, 3, 5}) {
    layer.subset.total = layer.subset.count = experts;
    for (int tokens = 1; tokens < 400; ++tokens) {
      std::vector<std::byte> memory(general::workspace_bytes(layer, tokens, 1));
      core::Arena arena(memory.data());
      const core::Sorting sorting = general::Buffers(arena, layer, tokens, 1).sorting;
      ASSERT_GE(sorting.starts - sorting.order,
                core::Sorting::length(tokens, experts, general::staged_tile_rows(layer, tokens, 1)))
          << tokens << " tokens of " << experts << " experts";
    }
  }
}

/// The bytes that the aligned words of a run cover, at most, by trying every row and stage.
unsigned longest_run(const Runs& runs, int cols, int stage_cols) {
  unsigned longest = 0;
  for (int index = 0; index < 64 && runs.size != 0; ++index) {
    const unsigned lead = runs.offset(index / 16, index % 16) % kRunWordBytes;
    for (int col = 0; col < cols; col += stage_cols) {
      const unsigned start = runs.column(col) / kRunWordBytes * kRunWordBytes;
      longest = std::max(longest, lead + runs.column(col + stage_cols - 1) + runs.size - start);
    }
  }
  return longest;
}

void expect_room(const core::Layer& layer, sorted::Arithmetic arithmetic,
                 const sm90::StageLayout& stage, int steps) {
  if (stage.rows == 0) return;
  const LayerRuns runs = find_runs(layer);
  for (const int index : {0, 2}) {
    const int cols = index == 0 ? layer.hidden() : layer.intermediate();
    EXPECT_LE(longest_run(runs.at(index).scales, cols, steps * 128), stage.scales.bytes);
    EXPECT_LE(longest_run(runs.at(index).zeros, cols, steps * 128), stage.zeros.bytes);
  }
  EXPECT_LE(stage.scales.bytes, kMaxRoomBytes);
  EXPECT_LE(steps * (256 * 64 + stage.rows * 128 * arithmetic.activation_bytes()),
            static_cast<int>(stage.zeros.start));
}

void expect_rings_have_room(const core::Layer& layer, Format activations) {
  const sorted::Arithmetic arithmetic{layer.down.format, activations};
  for (const int expert_rows : {1, 40, 500}) {
    const sm90::RingLayout ring =
        sm90::lay_out_ring(find_runs(layer), arithmetic, expert_rows, expert_rows == 500);
    EXPECT_LE(ring.stages * ring.stage_bytes, sm90::ring_bytes(arithmetic));
    EXPECT_GE(ring.tile_rows(), sm90::kLeastTileRows);
    expect_room(layer, arithmetic, ring.single, 1);
    expect_room(layer, arithmetic, ring.doubled, 2);
  }
}

TEST(StageLayout, HasRoomForEveryRunOfScales) {
  for (const DType type : {DType::e8m0, DType::bf16, DType::fp32}) {
    for (const int group : {32, 64, 96, 128, 160, 256, 512}) {
      for (int variant = 0; variant < 4; ++variant) {
        const Storage storage{
            Format::int4, type, 1, group, variant % 2 == 1, variant / 2 * core::size_bytes(type)};
        const core::Layer layer = layer_of(storage, Precision::a16, 2880, 416);
        SCOPED_TRACE(testing::Message() << "group " << group << ", variant " << variant);
        expect_rings_have_room(layer, Format::bf16);
        if (!storage.zeros) expect_rings_have_room(layer, Format::fp8);
      }
    }
  }
}

TEST(StageLayout, PublishedScalesAreCopiedInRuns) {
  for (const Storage& storage : {kMxfp4, kNvfp4, kInt4, kW4a8, kAwq}) {
    for (const MatrixRuns& runs :
         find_runs(with_lane_scales(layer_of(storage, Precision::a16, 2880, 416)))) {
      EXPECT_FALSE(runs.gathered);
    }
  }
}

}  // namespace
}  // namespace octomoe::cuda
