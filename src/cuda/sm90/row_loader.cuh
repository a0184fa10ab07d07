// How the loaders gather an item's rows of activations, which TMA cannot do: by cp.async, eight
// lanes to a row, swizzled by hand. Rows past the item's last hold anything: they reach only their
// own results, which are never stored.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace octomoe::cuda::sm90 {

inline constexpr int kRowLanes = kPanelBytes / 16;
inline constexpr int kRowsAtOnce = kLoaderThreads / kRowLanes;
static_assert(kRowsAtOnce == 8, "a thread's swizzle is then the same for all its rows");

/// Where a loader thread's bytes of its first row go in a panel.
__device__ __forceinline__ unsigned swizzled_place(int thread) {
  const int row = thread / kRowLanes;
  return row * kPanelBytes + (thread % kRowLanes ^ row) * 16;
}

/// One thread's part. Where its rows lie is kept in registers: while wgmma runs, a read of shared
/// memory before each copy would make the loaders the slowest part of the kernel.
class RowLoader {
  static constexpr int kCopies = kTileRows / kRowsAtOnce;

 public:
  __device__ __forceinline__ RowLoader(const Activations& source, const Item& item, int thread)
      : thread_(thread),
        rows_(uniform(item.rows)),
        stride_(static_cast<unsigned>(source.stride)),
        scale_step_stride_(static_cast<int>(source.scale_step_stride)),
        codes_(source.codes + thread % kRowLanes * 16) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources_[i] = item.source_row[thread / kRowLanes + i * kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      scales_[i] =
          source.scales + item.source_row[thread + i * kLoaderThreads] * source.scale_row_stride;
  }

  __device__ __forceinline__ void load_codes(std::uint32_t panel, std::uint64_t policy) const {
    const std::uint32_t target = panel + swizzled_place(thread_);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int done = i * kRowsAtOnce;
      if ((done == 16 || done % 32 == 0) && done != 0 && done >= rows_) break;
      cp_async_16(target + done * kPanelBytes, codes_ + std::uint64_t{sources_[i]} * stride_,
                  policy);
    }
  }

  __device__ __forceinline__ void load_scales(float* target) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = thread_ + i * kLoaderThreads;
      if (row < rows_) cp_async_4(shared_address(target + row), scales_[i]);
    }
  }

  __device__ __forceinline__ void advance(int steps) {
    codes_ += steps * kPanelBytes;
    // If the products with the stride were constant, each address would take more instructions.
    stride_ += opaque_zero();
#pragma unroll
    for (const float*& scale : scales_) scale += std::int64_t{steps} * scale_step_stride_;
  }

 private:
  int thread_;
  int rows_;
  unsigned stride_;
  int scale_step_stride_;
  const std::uint8_t* codes_;
  const float* scales_[2];
  unsigned sources_[kCopies];
};

/// The same beside four-bit weights. Their scales need the registers, and each address serves
/// several panels, so a row's eight lanes share the keeping of where their rows lie.
template <int kStepPanels, int kSteps, int kRows>
class PanelsLoader {
 public:
  __device__ __forceinline__ PanelsLoader(const Activations& source, const Item& item, int thread)
      : rows_(uniform(item.rows)),
        stride_(static_cast<unsigned>(source.stride)),
        place_(swizzled_place(thread)),
        codes_(source.codes + thread % kRowLanes * 16) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      sources_[i] =
          item.source_row[thread / kRowLanes + (i * kRowLanes + thread % kRowLanes) * kRowsAtOnce];
  }

  /// Copies the first `panels` of a stage, which lie `panel_bytes` apart.
  __device__ __forceinline__ void load_codes(std::uint32_t first_panel, int panel_bytes,
                                             int panels) const {
    if (kSteps == 2 && panels == 2 * kStepPanels)
      return load<2 * kStepPanels>(first_panel, panel_bytes);
    load<kStepPanels>(first_panel, panel_bytes);
  }

  __device__ __forceinline__ void advance(int steps) {
    codes_ += steps * kStepPanels * kPanelBytes;
  }

 private:
  template <int kPanels>
  __device__ __forceinline__ void load(std::uint32_t first_panel, int panel_bytes) const {
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      const int done = i * kRowsAtOnce;
      if ((done < 32 || done % 16 == 0) && done != 0 && done >= rows_) break;
      const unsigned row =
          __shfl_sync(kAllLanes, sources_[i / kRowLanes], i % kRowLanes, kRowLanes);
      const std::uint8_t* source = codes_ + std::uint64_t{row} * stride_;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        cp_async_16(first_panel + panel * panel_bytes + place_ + done * kPanelBytes,
                    source + panel * kPanelBytes);
    }
  }

  int rows_;
  unsigned stride_;
  unsigned place_;
  const std::uint8_t* codes_;
  unsigned sources_[2];
};

}  // namespace octomoe::cuda::sm90
