#include "core/checks/batch.h"

#include <cmath>

#include "core/arena.h"
#include "core/checks/routing.h"

namespace octomoe::core {

std::byte* aligned_scratch(const Argument& workspace, std::size_t needed_bytes, const char* sizer) {
  const auto bytes = static_cast<std::size_t>(workspace.elements() * size_bytes(workspace->dtype));
  if (bytes < needed_bytes) {
    workspace.fail("has ", bytes, " bytes, but this call needs ", needed_bytes, "; see ", sizer,
                   ".");
  }
  const auto address = reinterpret_cast<std::uintptr_t>(workspace->data);
  return static_cast<std::byte*>(workspace->data) +
         (round_up(address, Arena::kAlignment) - address);
}

int check_batch_size(const char* call, std::int64_t tokens, std::int64_t top_k) {
  in_range(call, "top_k", top_k, 1, kMaxTopK);
  return in_range(call, "tokens", tokens, 0, kMaxSlots / top_k);
}

CallChecks::CallChecks(const char* call, const Layer& layer, const Tensor& x, const Tensor& out,
                       DTypes out_types, const CallOptions& options)
    : call_(call),
      layer_(layer),
      options_(options),
      x_(call, "x", x, {DType::bf16, DType::fp16, DType::fp32, DType::fp8}),
      out_(call, "out", out, out_types) {
  x_.on(layer.device, "the experts' weights");
  if (x.rank < 1 || x_.last() != layer.hidden()) {
    x_.fail_shape("must be [..., ", layer.hidden(), "], the experts' hidden size.");
  }
  x_.with_unit_last_stride();
}

Batch CallChecks::with_ids(const Tensor& ids, const Tensor& weights) {
  if (options_.ids_out) refuse(call_, "ids_out", "was given, but only moe takes it.");
  if (options_.padding) refuse(call_, "padding", "was given, but only moe takes it.");
  const Argument chosen(call_, "ids", ids, kIndexTypes);
  if (ids.rank < 1 || chosen.last() < 1 || chosen.last() > kMaxTopK) {
    chosen.fail_shape("must be [..., top_k], with top_k from 1 to ", kMaxTopK, ".");
  }
  const std::int64_t top_k = chosen.last();
  chosen.per_token(x_, {top_k}, "top_k ids");
  const Argument factors(call_, "weights", weights,
                         {DType::fp32, DType::bf16, DType::fp16, DType::fp64, DType::fp8});
  factors.per_token(x_, {top_k}, "one weight per id");

  Batch batch = check_common(top_k);
  batch.ids = keep(chosen).rows();
  batch.weights = keep(factors).rows();
  return batch;
}

Batch CallChecks::with_logits(const Tensor& logits, const Router& router, Routing& routing) {
  const Argument scores(call_, "logits", logits, kFloatTypes);
  scores.on(layer_.device, "x");
  routing = check_routing(call_, router, scores);
  scores.per_token(x_, {routing.experts}, "one logit per expert");
  const Subset& subset = layer_.subset;
  if (subset.map && routing.experts != subset.total) {
    scores.fail_shape("must have one logit for each of expert_map's ", subset.total, " experts.");
  }
  if (!subset.map && routing.experts < subset.first + subset.count) {
    scores.fail_shape("must have at least ", subset.first + subset.count,
                      " logits for each token, to reach every expert held.");
  }

  const Batch batch = check_common(router.top_k());
  keep(scores);
  if (options_.padding) {
    const Argument padding(call_, "padding", *options_.padding, {DType::uint8});
    routing.padding = keep(padding.shaped({batch.tokens}, "[tokens]")).vector();
  }
  if (options_.ids_out) {
    const Argument ids(call_, "ids_out", *options_.ids_out, kIndexTypes);
    routing.ids_copy = ids.per_token(x_, {router.top_k()}, "top_k ids").writable_rows();
    for (const auto& other : kept_) {
      if (other) ids.apart_from(*other);
    }
    keep(ids);
  }
  return batch;
}

Batch CallChecks::with_groups(const std::optional<Tensor>& starts, const Tensor& counts,
                              Grouping& grouping) {
  grouping.experts = layer_.experts();
  in_slabs_ = !starts;
  if (in_slabs_ && (x_->rank != 3 || x_->shape[0] != grouping.experts)) {
    x_.fail_shape("with no starts it must be [", grouping.experts, ", capacity, ", layer_.hidden(),
                  "].");
  }
  Batch batch = check_common(1);
  batch.leaves_skipped = true;
  const auto per_expert = [&](const char* name, const Tensor& tensor) {
    const Argument argument(call_, name, tensor, kIndexTypes);
    return keep(argument.shaped({grouping.experts}, "[experts held]")).vector();
  };
  grouping.counts = per_expert("counts", counts);
  if (starts) grouping.starts = per_expert("starts", *starts);
  grouping.capacity = batch.tokens / grouping.experts;
  return batch;
}

Batch CallChecks::check_common(std::int64_t top_k) {
  Batch batch;
  batch.tokens = check_batch_size(call_, x_.row_count(), top_k);
  batch.top_k = static_cast<int>(top_k);
  batch.scale = options_.scale;
  batch.weight_on = options_.weight_on;
  batch.combine = options_.combine;
  if (!std::isfinite(batch.scale))
    refuse(call_, "scale", "is ", batch.scale, ", but must be finite.");

  out_.on(layer_.device, "x");
  if (batch.combine) {
    out_.per_token(x_, {layer_.hidden()}, "hidden values");
  } else {
    out_.per_token(x_, {top_k, layer_.hidden()}, "with combine=False, [top_k, hidden]");
  }
  batch.out = out_.with_unit_last_stride().writable_rows();
  batch.x = check_x();

  if (options_.add) {
    if (!batch.combine)
      refuse(call_, "add", "was given, but combine=False leaves no sum to add to.");
    const Argument add(call_, "add", *options_.add, kValueTypes);
    add.per_token(x_, {layer_.hidden()}, "hidden values").with_unit_last_stride();
    batch.add = keep(add, true).rows();
  }
  if (options_.live_tokens) {
    const Argument live(call_, "live_tokens", *options_.live_tokens, {DType::int32});
    if (live.elements() != 1) live.fail_shape("must be a scalar.");
    batch.live_tokens = static_cast<const std::int32_t*>(keep(live)->data);
  }
  return batch;
}

Rows CallChecks::check_x() {
  Rows rows;
  rows.values = rows_of(keep(x_, true), rows.value_gap);
  rows.scales = check_x_scale(rows.scale_gap);
  if (rows.value_gap != 0 || rows.scale_gap != 0) rows.slab_rows = x_->shape[1];
  return rows;
}

Array CallChecks::rows_of(const Argument& argument, std::int64_t& gap) const {
  const Tensor& view = *argument;
  if (!in_slabs_ || view.rank != 3 || view.shape[0] != x_->shape[0]) return argument.rows();
  const std::int64_t row_stride = view.stride[view.shape[1] == 1 ? 0 : 1];
  gap = view.shape[0] == 1 ? 0 : view.stride[0] - view.shape[1] * row_stride;
  return {view.data, row_stride, view.stride[2], view.dtype};
}

Array CallChecks::check_x_scale(std::int64_t& gap) {
  if (x_->dtype != DType::fp8) {
    if (options_.x_scale) {
      refuse(call_, "x_scale", "was given, but x is ", text(x_->dtype),
             "; only FP8 x takes a scale.");
    }
    return {};
  }
  if (!options_.x_scale) {
    refuse(call_, "x_scale", "is missing, but FP8 x needs one: a scalar, [tokens] or ",
           "[tokens, ceil(hidden / 128)].");
  }
  const Argument scale(call_, "x_scale", *options_.x_scale, kScaleTypes);
  keep(scale);
  const DType dtype = scale_type(scale->dtype);
  const std::int64_t tokens = x_.row_count();
  const int blocks = ceil_div(layer_.hidden(), kActivationBlock);
  if (scale.elements() == 1) return {scale->data, 0, 0, dtype};

  Tensor view = *options_.x_scale;
  const bool per_block = scale.last() == blocks && scale.row_count() == tokens;
  if (!per_block && scale.elements() != tokens) {
    scale.fail_shape("must be a scalar, ", text({tokens}), " (per token) or ",
                     text({tokens, blocks}), " (per token and 128 columns).");
  }
  if (!per_block && scale.last() != 1 && view.rank < kMaxRank) view.shape[view.rank++] = 1;
  Array array = rows_of(Argument(call_, "x_scale", view, kScaleTypes), gap);
  array.dtype = dtype;
  if (!per_block) array.col_stride = 0;
  return array;
}

const Argument& CallChecks::keep(const Argument& argument, bool may_be_out) {
  argument.on(layer_.device, "x");
  out_.apart_from(argument, may_be_out);
  return kept_.at(kept_count_++).emplace(argument);
}

std::byte* CallChecks::workspace(const Tensor& workspace, std::size_t needed_bytes) const {
  const Argument scratch(call_, "workspace", workspace, {workspace.dtype});
  scratch.on(layer_.device, "x").contiguous();
  std::byte* start = aligned_scratch(scratch, needed_bytes, "Experts.workspace_bytes");
  scratch.apart_from(out_);
  for (const auto& other : kept_) {
    if (other) scratch.apart_from(*other);
  }
  return start;
}

}  // namespace octomoe::core
