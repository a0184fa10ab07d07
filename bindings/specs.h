// Weights, experts, routers and options arrive as the plain tuples that the package builds, with
// enums as their indices.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <vector>

#include "dlpack.h"
#include "octomoe/experts.h"

namespace octomoe::python {

/// A tensor, and what it was like when it was read.
struct Seen {
  nb::handle object;
  Tensor view;
};

/// Reads a tuple's fields in order, and adds its tensors to any `seen`.
class Fields {
 public:
  Fields(nb::handle tuple, const char* call, const char* owner = "",
         std::vector<Seen>* seen = nullptr)
      : tuple_(nb::cast<nb::tuple>(tuple)), call_(call), owner_(owner), seen_(seen) {}

  nb::handle next() {
    const nb::handle field = PyTuple_GetItem(tuple_.ptr(), index_++);
    if (!field.is_valid()) throw nb::python_error();
    return field;
  }
  template <class T>
  T value() {
    return nb::cast<T>(next());
  }
  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(value<int>());
  }
  Tensor tensor(const char* name) { return view(next(), name); }
  std::optional<Tensor> optional_tensor(const char* name) {
    const nb::handle field = next();
    if (field.is_none()) return std::nullopt;
    return view(field, name);
  }
  PerExpert per_expert(const char* name) {
    const nb::handle field = next();
    if (nb::isinstance<nb::float_>(field)) return nb::cast<float>(field);
    return view(field, name);
  }

 private:
  Tensor view(nb::handle field, const char* name) {
    const Tensor tensor = torch().view(field, call_, name, owner_);
    if (seen_ != nullptr) seen_->push_back({field, tensor});
    return tensor;
  }

  nb::tuple tuple_;
  const char* call_;
  const char* owner_;
  std::vector<Seen>* seen_;
  Py_ssize_t index_ = 0;
};

inline Weight to_weight(nb::handle spec, const char* call, const char* owner = "",
                        std::vector<Seen>* seen = nullptr) {
  Fields fields(spec, call, owner, seen);
  Weight weight{.data = fields.tensor("data"),
                .scale = fields.optional_tensor("scale"),
                .block = fields.value<std::optional<Extent>>(),
                .zero = fields.optional_tensor("zero"),
                .bias = fields.optional_tensor("bias")};
  if (const auto format = fields.value<std::optional<int>>())
    weight.format = static_cast<Format>(*format);
  weight.offset = fields.value<Extent>();
  weight.global_scale = fields.optional_tensor("global_scale");
  return weight;
}

inline std::vector<Tuning> to_tuning(nb::handle entries) {
  std::vector<Tuning> tuning;
  for (const nb::handle entry : nb::cast<nb::tuple>(entries)) {
    Fields fields(entry, "Experts");
    tuning.push_back({.tokens = fields.value<std::int64_t>(),
                      .top_k = fields.value<std::int64_t>(),
                      .decode = fields.value<std::optional<bool>>(),
                      .pair_blocks = fields.value<std::optional<bool>>(),
                      .sort_x = fields.value<std::optional<bool>>(),
                      .keep_in_l2 = fields.value<std::optional<bool>>(),
                      .combine_early = fields.value<std::optional<bool>>()});
  }
  return tuning;
}

inline Experts to_experts(nb::handle spec, std::vector<Seen>& seen) {
  constexpr const char* kCall = "Experts";
  Fields fields(spec, kCall, "", &seen);
  const nb::handle gate = fields.next();
  const nb::handle up = fields.next();
  const Weight down = to_weight(fields.next(), kCall, "down.", &seen);
  const ExpertsOptions options{.layout = fields.choice<Layout>(),
                               .activation = {.kind = fields.choice<ActivationKind>(),
                                              .alpha = fields.per_expert("activation.alpha"),
                                              .beta = fields.per_expert("activation.beta"),
                                              .limit = fields.per_expert("activation.limit"),
                                              .clamp = fields.choice<Clamp>(),
                                              .gate_cap = fields.value<std::optional<float>>(),
                                              .up_cap = fields.value<std::optional<float>>()},
                               .precision = fields.choice<Precision>(),
                               .first_expert = fields.value<std::int64_t>(),
                               .num_experts = fields.value<std::optional<std::int64_t>>(),
                               .expert_map = fields.optional_tensor("expert_map"),
                               .batch_invariant = fields.value<bool>(),
                               .max_sms = fields.value<std::optional<std::int64_t>>(),
                               .tuning = to_tuning(fields.next())};
  if (up.is_none()) return {to_weight(gate, kCall, "gate_up.", &seen), down, options};
  return {to_weight(gate, kCall, "gate.", &seen), to_weight(up, kCall, "up.", &seen), down,
          options};
}

inline Router to_router(nb::handle spec) {
  Fields fields(spec, "Router");
  const auto top_k = fields.value<std::int64_t>();
  return Router(top_k, {.score = fields.choice<Score>(),
                        .renormalize = fields.value<bool>(),
                        .bias = fields.optional_tensor("bias"),
                        .groups = fields.value<std::int64_t>(),
                        .top_groups = fields.value<std::int64_t>(),
                        .group_score = fields.choice<GroupScore>(),
                        .scale = fields.value<float>()});
}

inline CallOptions to_options(nb::handle spec, const char* call) {
  Fields fields(spec, call);
  return {.x_scale = fields.optional_tensor("x_scale"),
          .scale = fields.value<float>(),
          .weight_on = fields.choice<WeightOn>(),
          .combine = fields.value<bool>(),
          .add = fields.optional_tensor("add"),
          .live_tokens = fields.optional_tensor("live_tokens"),
          .ids_out = fields.optional_tensor("ids_out"),
          .padding = fields.optional_tensor("padding")};
}

}  // namespace octomoe::python
