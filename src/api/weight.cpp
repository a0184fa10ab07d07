#include "octomoe/weight.h"

#include "api/dispatch.h"
#include "core/checks/argument.h"
#include "core/checks/weight.h"

namespace octomoe {

Format check(const Weight& weight) {
  return core::check_weight("Weight", "", weight).matrix.format;
}

void quantize(const Tensor& values, const Weight& into, const Context& context, Scaling scaling) {
  constexpr const char* kCall = "quantize";
  const core::Argument source(kCall, "tensor", values, core::kValueTypes);
  const core::CheckedWeight target = core::check_weight(kCall, "", into);
  source.on(target.device, "data")
      .shaped({target.experts, target.matrix.rows, target.matrix.cols}, "the shape of data");
  if (!into.scale) {
    core::refuse(kCall, "format", "is \"", core::name_of(target.matrix.format),
                 "\", but must be one with a scale.");
  }
  core::Argument(kCall, "scale", *into.scale, {into.scale->dtype}).contiguous();
  if (into.zero) {
    const core::Argument zero(kCall, "zero", *into.zero, {DType::uint8});
    if (target.matrix.zeros.packed) zero.fail_shape("must have one for each scale.");
    zero.contiguous();
  }
  core::Argument(kCall, "data", into.data, {into.data.dtype}).contiguous();
  if (into.offset != Extent{}) {
    core::refuse(kCall, "offset", "is ", core::text({into.offset[0], into.offset[1]}),
                 ", but must be [0, 0]: quantise the whole matrix, then take shards.");
  }
  const core::Quantization job{
      .values = {values.data, values.stride[1], values.stride[2], values.dtype},
      .values_expert_stride = values.stride[0],
      .into = target.matrix,
      .experts = target.experts,
      .searches = scaling == Scaling::search && core::Quantization::can_search(target.matrix)};
  api::backend_for(target.device).quantize(job, target.device, context);
}

void dequantize(const Weight& weight, const Tensor& out, const Context& context) {
  constexpr const char* kCall = "dequantize";
  const core::CheckedWeight source = core::check_weight(kCall, "", weight);
  core::Argument(kCall, "out", out, {DType::fp32})
      .on(source.device, "data")
      .shaped({source.experts, source.matrix.rows, source.matrix.cols}, "the shape of data")
      .contiguous();
  api::backend_for(source.device)
      .dequantize(source.matrix, source.experts, static_cast<float*>(out.data), source.device,
                  context);
}

}  // namespace octomoe
