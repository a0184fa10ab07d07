// The C interface, in terms of the C++ one.
#include "octomoe/c.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>

#include "core/checks/argument.h"
#include "octomoe/octomoe.h"

struct octomoe_experts : octomoe::Experts {};
struct octomoe_router : octomoe::Router {};

namespace octomoe {
namespace {

template <std::size_t kSize>
void copy_text(std::string_view text, char (&target)[kSize]) {
  target[text.copy(target, kSize - 1)] = '\0';
}

auto& last_error() {
  thread_local char message[1024] = {};
  return message;
}

/// Converts one call's arguments, and refuses those that C++'s types would have ruled out.
class Arguments {
 public:
  explicit Arguments(const char* call) : call_(call) {}

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (pointer == nullptr) core::refuse(call_, name, "is NULL, but must be given.");
    return *pointer;
  }

  Tensor tensor(const char* name, const octomoe_tensor* pointer) const {
    const octomoe_tensor& given = required(name, pointer);
    const auto field = [&](const char* suffix, std::int32_t value, int least, int most) {
      if (value < least || value > most) {
        core::refuse(call_, core::join(name, suffix), "is ", value, ", but must be from ", least,
                     " to ", most, ".");
      }
      return value;
    };
    Tensor view{.data = given.data,
                .dtype = static_cast<DType>(field(".dtype", given.dtype, 0, OCTOMOE_INT64)),
                .rank = field(".rank", given.rank, 0, kMaxRank)};
    if (field(".device", given.device, OCTOMOE_CPU, INT32_MAX) != OCTOMOE_CPU) {
      view.device = {DeviceKind::cuda, given.device};
    }
    std::copy_n(given.shape, view.rank, view.shape.begin());
    std::copy_n(given.stride, view.rank, view.stride.begin());
    return view;
  }

  std::optional<Tensor> optional(const char* name, const octomoe_tensor* pointer) const {
    return pointer != nullptr ? std::optional(tensor(name, pointer)) : std::nullopt;
  }

  Weight weight(const char* name, const octomoe_weight* pointer) const {
    const octomoe_weight given = sized(name, pointer, offsetof(octomoe_weight, global_scale));
    const auto of = [&](const char* field) { return std::string(name) + field; };
    Weight weight{.data = tensor(of(".data").c_str(), given.data),
                  .scale = optional(of(".scale").c_str(), given.scale),
                  .zero = optional(of(".zero").c_str(), given.zero),
                  .bias = optional(of(".bias").c_str(), given.bias),
                  .offset = {given.offset[0], given.offset[1]},
                  .global_scale = optional(of(".global_scale").c_str(), given.global_scale)};
    if (given.block[0] != 0 || given.block[1] != 0) weight.block = {given.block[0], given.block[1]};
    if (given.format != OCTOMOE_FORMAT_INFERRED) {
      weight.format = choice(of(".format").c_str(), given.format, Format::nvfp4);
    }
    return weight;
  }

  [[nodiscard]] ExpertsOptions options(const octomoe_experts_options* pointer) const {
    if (pointer == nullptr) return {};
    const octomoe_experts_options given =
        sized("options", pointer, offsetof(octomoe_experts_options, gate_cap));
    const auto per_expert = [&](const char* name, const octomoe_per_expert& number) {
      return number.each != nullptr ? PerExpert(tensor(name, number.each))
                                    : PerExpert(number.value);
    };
    const auto unless_zero = [](auto value) {
      return value != 0 ? std::optional(value) : std::nullopt;
    };
    return {.layout = choice("layout", given.layout, Layout::ungated),
            .activation = {.kind = choice("activation", given.activation, ActivationKind::situ),
                           .alpha = per_expert("alpha", given.alpha),
                           .beta = per_expert("beta", given.beta),
                           .limit = per_expert("limit", given.limit),
                           .clamp = choice("clamp", given.clamp, Clamp::output),
                           .gate_cap = unless_zero(given.gate_cap),
                           .up_cap = unless_zero(given.up_cap)},
            .precision = choice("precision", given.precision, Precision::fast),
            .first_expert = given.first_expert,
            .num_experts = unless_zero(given.num_experts),
            .expert_map = optional("expert_map", given.expert_map),
            .batch_invariant = given.batch_invariant != 0,
            .max_sms = unless_zero(given.max_sms)};
  }

  [[nodiscard]] CallOptions options(const octomoe_call_options* pointer) const {
    if (pointer == nullptr) return {};
    const octomoe_call_options given = sized("options", pointer);
    return {.x_scale = optional("x_scale", given.x_scale),
            .scale = given.scale,
            .weight_on = choice("weight_on", given.weight_on, WeightOn::gate_up),
            .combine = given.combine != 0,
            .add = optional("add", given.add),
            .live_tokens = optional("live_tokens", given.live_tokens),
            .ids_out = optional("ids_out", given.ids_out)};
  }

  [[nodiscard]] RouterOptions options(const octomoe_router_options* pointer) const {
    if (pointer == nullptr) return {};
    const octomoe_router_options given = sized("options", pointer);
    return {.score = choice("score", given.score, Score::none),
            .renormalize = given.renormalize != 0,
            .bias = optional("bias", given.bias),
            .groups = given.groups,
            .top_groups = given.top_groups,
            .group_score = choice("group_score", given.group_score, GroupScore::max),
            .scale = given.scale};
  }

 private:
  template <class Enum>
  Enum choice(const char* name, std::int32_t value, Enum last) const {
    return static_cast<Enum>(core::in_range(call_, name, value, 0, static_cast<int>(last)));
  }

  /// A copy. A struct that has grown may still have its `earlier` size: the rest is then zeros.
  template <class T>
  T sized(const char* name, const T* pointer, std::size_t earlier = sizeof(T)) const {
    const std::size_t size = required(name, pointer).size;
    if (size != sizeof(T) && size != earlier) {
      core::refuse(
          call_, core::join(name, ".size"), "is ", size, ", but must be ", sizeof(T),
          ". Start from its OCTOMOE_DEFAULT_ macro, in a header no newer than the library.");
    }
    T whole{};
    std::memcpy(&whole, pointer, size);
    return whole;
  }

  const char* call_;
};

Context to_context(const octomoe_context* given) {
  return given != nullptr ? Context{given->stream, given->threads} : Context{};
}

/// Runs body(arguments), and turns an exception into a status.
template <class Body>
octomoe_status guarded(const char* call, Body body) noexcept {
  try {
    body(Arguments(call));
    return OCTOMOE_OK;
  } catch (const std::exception& error) {
    copy_text(error.what(), last_error());
    if (dynamic_cast<const ValueError*>(&error) != nullptr) return OCTOMOE_VALUE_ERROR;
    if (dynamic_cast<const TypeError*>(&error) != nullptr) return OCTOMOE_TYPE_ERROR;
    return dynamic_cast<const DeviceError*>(&error) != nullptr ? OCTOMOE_DEVICE_ERROR
                                                               : OCTOMOE_OTHER_ERROR;
  }
}

}  // namespace
}  // namespace octomoe

using octomoe::Arguments;
using octomoe::guarded;
using octomoe::to_context;

const char* octomoe_last_error() { return octomoe::last_error(); }
const char* octomoe_version() { return octomoe::version(); }

octomoe_status octomoe_quantize(const octomoe_tensor* values, const octomoe_weight* into,
                                const octomoe_context* context) {
  return guarded("quantize", [&](Arguments in) {
    quantize(in.tensor("values", values), in.weight("into", into), to_context(context),
             octomoe::Scaling::extremes);
  });
}

octomoe_status octomoe_dequantize(const octomoe_weight* weight, const octomoe_tensor* out,
                                  const octomoe_context* context) {
  return guarded("dequantize", [&](Arguments in) {
    dequantize(in.weight("weight", weight), in.tensor("out", out), to_context(context));
  });
}

octomoe_status octomoe_experts_create(const octomoe_weight* gate_up, const octomoe_weight* up,
                                      const octomoe_weight* down,
                                      const octomoe_experts_options* options,
                                      octomoe_experts** experts) {
  return guarded("Experts", [&](Arguments in) {
    in.required("experts", experts) = nullptr;
    const octomoe::Weight first = in.weight("gate_up", gate_up);
    const octomoe::Weight last = in.weight("down", down);
    *experts = new octomoe_experts{
        up != nullptr ? octomoe::Experts(first, in.weight("up", up), last, in.options(options))
                      : octomoe::Experts(first, last, in.options(options))};
  });
}

octomoe_status octomoe_router_create(int64_t top_k, const octomoe_router_options* options,
                                     octomoe_router** router) {
  return guarded("Router", [&](Arguments in) {
    in.required("router", router) = nullptr;
    *router = new octomoe_router{octomoe::Router(top_k, in.options(options))};
  });
}

// NOLINTBEGIN(misc-const-correctness): these end what they point to.
void octomoe_experts_destroy(octomoe_experts* experts) { delete experts; }
void octomoe_router_destroy(octomoe_router* router) { delete router; }
// NOLINTEND(misc-const-correctness)

octomoe_status octomoe_experts_workspace_bytes(const octomoe_experts* experts, int64_t tokens,
                                               int64_t top_k, size_t* bytes) {
  return guarded("Experts.workspace_bytes", [&](Arguments in) {
    in.required("bytes", bytes) = in.required("experts", experts).workspace_bytes(tokens, top_k);
  });
}

octomoe_status octomoe_experts_explain(const octomoe_experts* experts, int64_t tokens,
                                       int64_t top_k, octomoe_plan* plan) {
  return guarded("Experts.explain", [&](Arguments in) {
    const octomoe::Plan found = in.required("experts", experts).explain(tokens, top_k);
    octomoe_plan& result = in.required("plan", plan);
    octomoe::copy_text(found.kernel, result.kernel);
    octomoe::copy_text(found.reason, result.reason);
    result.precision = static_cast<int32_t>(found.precision);
    result.chunk_tokens = found.chunk_tokens;
  });
}

octomoe_status octomoe_experts_run(const octomoe_experts* experts, const octomoe_tensor* x,
                                   const octomoe_tensor* ids, const octomoe_tensor* weights,
                                   const octomoe_tensor* out, const octomoe_tensor* workspace,
                                   const octomoe_call_options* options,
                                   const octomoe_context* context) {
  return guarded("experts", [&](Arguments in) {
    in.required("experts", experts)(in.tensor("x", x), in.tensor("ids", ids),
                                    in.tensor("weights", weights), in.tensor("out", out),
                                    in.tensor("workspace", workspace), in.options(options),
                                    to_context(context));
  });
}

octomoe_status octomoe_experts_grouped(const octomoe_experts* experts, const octomoe_tensor* x,
                                       const octomoe_tensor* starts, const octomoe_tensor* counts,
                                       const octomoe_tensor* out, const octomoe_tensor* workspace,
                                       const octomoe_tensor* x_scale,
                                       const octomoe_context* context) {
  return guarded("grouped", [&](Arguments in) {
    in.required("experts", experts)
        .grouped(in.tensor("x", x), in.optional("starts", starts), in.tensor("counts", counts),
                 in.tensor("out", out), in.tensor("workspace", workspace),
                 in.optional("x_scale", x_scale), to_context(context));
  });
}

octomoe_status octomoe_reference(const octomoe_experts* experts, const octomoe_tensor* x,
                                 const octomoe_tensor* ids, const octomoe_tensor* weights,
                                 const octomoe_tensor* out, const octomoe_call_options* options,
                                 const octomoe_context* context) {
  return guarded("reference", [&](Arguments in) {
    reference(in.required("experts", experts), in.tensor("x", x), in.tensor("ids", ids),
              in.tensor("weights", weights), in.tensor("out", out), in.options(options),
              to_context(context));
  });
}

octomoe_status octomoe_router_run(const octomoe_router* router, const octomoe_tensor* logits,
                                  const octomoe_tensor* ids, const octomoe_tensor* weights,
                                  const octomoe_context* context) {
  return guarded("router", [&](Arguments in) {
    in.required("router", router)(in.tensor("logits", logits), in.tensor("ids", ids),
                                  in.tensor("weights", weights), to_context(context));
  });
}

octomoe_status octomoe_moe(const octomoe_tensor* x, const octomoe_tensor* logits,
                           const octomoe_router* router, const octomoe_experts* experts,
                           const octomoe_tensor* out, const octomoe_tensor* workspace,
                           const octomoe_call_options* options, const octomoe_context* context) {
  return guarded("moe", [&](Arguments in) {
    moe(in.tensor("x", x), in.tensor("logits", logits), in.required("router", router),
        in.required("experts", experts), in.tensor("out", out), in.tensor("workspace", workspace),
        in.options(options), to_context(context));
  });
}

octomoe_status octomoe_sort_sizes(int64_t ids, int64_t num_experts, int64_t align, int64_t* slots,
                                  size_t* workspace_bytes) {
  return guarded("sort_sizes", [&](Arguments in) {
    const octomoe::SortSizes sizes = octomoe::sort_sizes(ids, num_experts, align);
    size_t& bytes = in.required("workspace_bytes", workspace_bytes);
    in.required("slots", slots) = sizes.slots;
    bytes = sizes.workspace_bytes;
  });
}

octomoe_status octomoe_sort(const octomoe_tensor* ids, int64_t num_experts, int64_t align,
                            const octomoe_tensor* slots, const octomoe_tensor* starts,
                            const octomoe_tensor* counts, const octomoe_tensor* workspace,
                            const octomoe_context* context) {
  return guarded("sort", [&](Arguments in) {
    const octomoe::Sorted out{in.tensor("slots", slots), in.tensor("starts", starts),
                              in.tensor("counts", counts)};
    sort(in.tensor("ids", ids), num_experts, out, in.tensor("workspace", workspace), align,
         to_context(context));
  });
}
