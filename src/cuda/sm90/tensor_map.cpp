#include "cuda/sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include <bit>

#include "core/checks/argument.h"
#include "cuda/runtime.h"

namespace octomoe::cuda::sm90 {
namespace {

/// `sizes` is (bytes, rows, matrices). Only a box as wide as a panel is swizzled.
CUtensorMap tensor_map(const std::uint8_t* data, std::array<std::int64_t, 3> sizes,
                       std::array<std::int64_t, 2> strides_bytes, cuuint32_t box_bytes,
                       cuuint32_t box_rows, CUtensorMapL2promotion promotion) {
  static const auto encode = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      driver_function("cuTensorMapEncodeTiled"));
  const auto unsigned_sizes = std::bit_cast<std::array<cuuint64_t, 3>>(sizes);
  const auto strides = std::bit_cast<std::array<cuuint64_t, 2>>(strides_bytes);
  const std::array<cuuint32_t, 3> box = {box_bytes, box_rows, 1};
  const std::array<cuuint32_t, 3> element_strides = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<std::uint8_t*>(data),
             unsigned_sizes.data(), strides.data(), box.data(), element_strides.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_bytes == kPanelBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(core::join("CUDA failed while describing a tensor to TMA: error ",
                                 static_cast<int>(status), "."));
  }
  return map;
}

}  // namespace

CUtensorMap weight_map(const core::Matrix& matrix, int box_bytes, int experts, bool stream) {
  const int bits = core::facts_of(matrix.format).bits;
  // Four-bit weights are used too slowly for what is fetched ahead to stay in L2.
  const CUtensorMapL2promotion promotion = bits == 4 ? CU_TENSOR_MAP_L2_PROMOTION_NONE
                                           : stream  ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return tensor_map(matrix.data, {matrix.cols * bits / 8, matrix.rows, experts},
                    {matrix.row_stride_bytes, matrix.expert_stride_bytes}, box_bytes, kHalfOutputs,
                    promotion);
}

CUtensorMap row_map(const Activations& rows, int count, int box_rows) {
  return tensor_map(rows.codes, {rows.stride, count, 1}, {rows.stride, rows.stride * count},
                    kPanelBytes, box_rows, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace octomoe::cuda::sm90
