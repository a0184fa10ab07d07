#include "core/checks/layer.h"

#include <cmath>
#include <limits>
#include <variant>

#include "core/checks/argument.h"
#include "core/checks/weight.h"

namespace octomoe::core {
namespace {

constexpr const char* kCall = "Experts";
constexpr std::int64_t kMaxId = std::numeric_limits<std::int32_t>::max();

void refuse_scale_per_half(const char* owner, const CheckedWeight& weight) {
  if (weight.scale_per_half) {
    refuse(kCall, join(owner, "scale"), "has shape ", text({weight.experts, 2}),
           ", which only stacked gate and up rows may have; expected ", text({weight.experts}),
           " or ", text({weight.experts, weight.matrix.rows}), ".");
  }
  if (weight.matrix.second_half != kWholeAxis) {
    refuse(kCall, join(owner, "global_scale"), "has shape ", text({weight.experts, 2}),
           ", which only stacked gate and up rows may have; expected ", text({weight.experts}),
           ".");
  }
}

void check_a8(const char* owner, Format format, Format down) {
  if (format == down && facts_of(format).takes_a8) return;
  std::string takers;
  for (std::size_t index = 0; index < kFormatNames.size(); ++index) {
    if (!facts_of(static_cast<Format>(index)).takes_a8) continue;
    takers += join(takers.empty() ? "\"" : ", \"", kFormatNames.at(index), "\"");
  }
  refuse(kCall, "precision", "is \"a8\", but ", owner, "format is \"", name_of(format),
         "\" and down.format \"", name_of(down),
         "\"; it needs all the weights to be the same one of ", takers,
         R"(. precision="fast" takes any weights.)");
}

/// Checks one of the first GEMM's weights against `down`. It stacks `parts` projections.
Matrix check_against_down(const char* owner, const Weight& weight, const Layer& layer, int parts,
                          bool interleaved = false) {
  CheckedWeight checked = check_weight(kCall, owner, weight);
  const Argument data(kCall, owner, "data", weight.data, {weight.data.dtype});
  const int packed = facts_of(checked.matrix.format).codes_per_element();
  const std::int64_t rows = std::int64_t{parts} * layer.intermediate();
  data.on(layer.device, "down");
  if (checked.matrix.cols != layer.hidden() ||
      !data.has_shape({layer.experts(), rows, data.last()})) {
    data.fail_shape("must be ", text({layer.experts(), rows, layer.hidden() / packed}),
                    ", which is [experts, ", parts == 2 ? "2 * " : "", "intermediate, hidden",
                    packed == 2 ? " / 2" : "", "] for down's [experts, hidden, intermediate].",
                    layer.hidden() % packed == 0 ? "" : " Four-bit codes need an even hidden.");
  }
  if (layer.precision == Precision::a8) check_a8(owner, checked.matrix.format, layer.down.format);
  if (parts == 1) refuse_scale_per_half(owner, checked);
  if (checked.scale_per_half && interleaved) checked.matrix.scales.block_rows = kWholeAxis;
  return checked.matrix;
}

/// Half `which` (0 or 1) of the rows of `both`.
Matrix take_half(const Matrix& both, int which, bool interleaved) {
  Matrix half = both;
  half.rows = both.rows / 2;
  const int first = interleaved ? which : which * half.rows;
  const int step = interleaved ? 2 : 1;
  half.data += first * both.row_stride_bytes;
  half.row_stride_bytes *= step;
  if (both.bias) {
    half.bias.data = both.bias.address(0, first);
    half.bias.col_stride *= step;
  }
  if (both.global_scale) half.global_scale.data = both.global_scale.address(0, which);
  half.second_half = kWholeAxis;

  // Moving the scales' base to the half's own first block keeps first_row inside a block.
  Scales& scales = half.scales;
  const bool whole = scales.block_rows == kWholeAxis;
  const int skipped = whole ? which : (scales.first_row + first) / scales.block_rows;
  scales.data = static_cast<const char*>(scales.data) +
                skipped * scales.row_stride * size_bytes(scales.dtype);
  half.zeros.first_block = skipped;
  scales.first_row = whole ? 0 : (scales.first_row + first) % scales.block_rows;
  scales.row_step = step;
  if (scales.first_row + (half.rows - 1) * step < scales.block_rows) scales.block_rows = kWholeAxis;
  return half;
}

Parameter check_parameter(const char* name, const PerExpert& given, const Layer& layer,
                          bool is_limit = false) {
  if (const auto* tensor = std::get_if<Tensor>(&given)) {
    return {.values = Argument(kCall, name, *tensor, kValueTypes)
                          .on(layer.device, "down")
                          .shaped({layer.experts()}, "[experts]")
                          .vector()};
  }
  const float value = std::get<float>(given);
  if (is_limit ? !(value >= 0) : !std::isfinite(value)) {
    refuse(kCall, name, "is ", value, ", but must be ", is_limit ? "0 or more." : "finite.");
  }
  return {.values = {}, .value = value};
}

/// Infinite if there is none. `takers` says which activations have it, if this one does not.
float check_cap(const char* name, std::optional<float> given, const char* takers) {
  // Between these, neither the cap's reciprocal nor twice it leaves FP32's normal numbers.
  constexpr float kLeast = 1e-30F;
  constexpr float kMost = 1e30F;
  if (!given) return INFINITY;
  if (takers != nullptr) refuse(kCall, name, "was given, but only ", takers, " can have one.");
  if (std::isnan(*given) || *given < kLeast || *given > kMost) {
    refuse(kCall, name, "is ", *given, ", but must be from ", kLeast, " to ", kMost,
           ", or be left out.");
  }
  return *given;
}

LayerActivation check_activation(const Activation& given, bool gated, const Layer& layer) {
  const bool situ = given.kind == ActivationKind::situ;
  if (situ && !given.gate_cap) {
    refuse(kCall, "activation.gate_cap", R"(is missing, but "situ" needs one.)");
  }
  const bool caps_gate = situ || given.kind == ActivationKind::relu2;
  return {.alpha = check_parameter("activation.alpha", given.alpha, layer),
          .beta = check_parameter("activation.beta", given.beta, layer),
          .limit = check_parameter("activation.limit", given.limit.value_or(INFINITY), layer, true),
          .gate_cap = check_cap("activation.gate_cap", given.gate_cap,
                                caps_gate ? nullptr : R"("situ" and "relu2")"),
          .up_cap = check_cap("activation.up_cap", given.up_cap,
                              situ && gated ? nullptr : R"(a gated "situ")"),
          .kind = given.kind,
          .clamp = given.clamp,
          .gated = gated};
}

Subset check_subset(const ExpertsOptions& options, const CheckedWeight& down) {
  Subset subset;
  subset.count = down.experts;
  subset.first = in_range(kCall, "first_expert", options.first_expert, 0, kMaxId - down.experts);
  if (!options.expert_map) {
    const std::int64_t least = subset.first + subset.count;
    subset.total =
        in_range(kCall, "num_experts", options.num_experts.value_or(least), least, kMaxId);
    return subset;
  }
  const Argument map(kCall, "expert_map", *options.expert_map, kIndexTypes);
  map.on(down.device, "down");
  if (map->rank != 1 || map.elements() == 0) map.fail_shape("must be [num_experts].");
  if (options.num_experts) map.shaped({*options.num_experts}, "[num_experts]");
  if (subset.first != 0) {
    refuse(kCall, "first_expert", "is ", subset.first, ", but must be 0 when expert_map is given.");
  }
  subset.map = map.vector();
  subset.total = map.elements();
  return subset;
}

/// Everything but gate and up.
Layer check_rest(const Weight& down, const ExpertsOptions& options) {
  const CheckedWeight checked = check_weight(kCall, "down.", down);
  refuse_scale_per_half("down.", checked);
  in_range(kCall, "hidden (the rows of down.data)", checked.matrix.rows, 1, kMaxSize);

  Layer layer;
  layer.down = checked.matrix;
  layer.device = checked.device;
  layer.subset = check_subset(options, checked);
  layer.precision = options.precision;
  layer.batch_invariant = options.batch_invariant;
  if (options.max_sms) layer.max_sms = in_range(kCall, "max_sms", *options.max_sms, 1, kMaxId);
  layer.activation = check_activation(options.activation, options.layout != Layout::ungated, layer);
  return layer;
}

}  // namespace

Layer check_layer(const Weight& gate_up, const Weight& down, const ExpertsOptions& options) {
  Layer layer = check_rest(down, options);
  if (options.layout == Layout::ungated) {
    layer.gate = layer.up = check_against_down("gate_up.", gate_up, layer, 1);
    return layer;
  }
  const bool interleaved = options.layout == Layout::interleaved;
  const Matrix both = check_against_down("gate_up.", gate_up, layer, 2, interleaved);
  if (!interleaved && gate_up.offset[0] != 0) {
    refuse(kCall, "gate_up.offset", "starts at row ", gate_up.offset[0],
           ", but stacked halves must start at row 0. Pass gate_up as a pair (gate, up) of "
           "separate Weights, each with its own offset and scales.");
  }
  const int gate_half = options.layout == Layout::up_gate ? 1 : 0;
  layer.gate = take_half(both, gate_half, interleaved);
  layer.up = take_half(both, 1 - gate_half, interleaved);
  return layer;
}

Layer check_layer(const Weight& gate, const Weight& up, const Weight& down,
                  const ExpertsOptions& options) {
  if (options.layout != Layout::gate_up) {
    refuse(kCall, "layout", "describes the rows of one stacked tensor, but gate_up is a pair ",
           "(gate, up); expected the default layout, \"gate_up\".");
  }
  Layer layer = check_rest(down, options);
  layer.gate = check_against_down("gate.", gate, layer, 1);
  layer.up = check_against_down("up.", up, layer, 1);
  return layer;
}

}  // namespace octomoe::core
