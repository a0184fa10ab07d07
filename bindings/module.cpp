// octomoe._native: the C++ interface, for the Python package's own use.
//
// It keeps no state. Weights, experts, routers and options arrive as the plain tuples that the
// package builds, with enums as their indices, and every tensor is viewed anew at each call.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <stdexcept>
#include <vector>

#include "dlpack.h"
#include "octomoe/octomoe.h"

namespace octomoe::python {
namespace {

const Torch& torch() {
  static const Torch instance;
  return instance;
}

/// Reads a tuple's fields in order.
class Fields {
 public:
  Fields(nb::handle tuple, const char* call, const char* owner = "")
      : tuple_(nb::cast<nb::tuple>(tuple)), call_(call), owner_(owner) {}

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
  Tensor tensor(const char* name) { return torch().view(next(), call_, name, owner_); }
  std::optional<Tensor> optional_tensor(const char* name) {
    return torch().optional_view(next(), call_, name, owner_);
  }
  PerExpert per_expert(const char* name) {
    const nb::handle field = next();
    if (nb::isinstance<nb::float_>(field)) return nb::cast<float>(field);
    return torch().view(field, call_, name, owner_);
  }

 private:
  nb::tuple tuple_;
  const char* call_;
  const char* owner_;
  Py_ssize_t index_ = 0;
};

Weight to_weight(nb::handle spec, const char* call, const char* owner = "") {
  Fields fields(spec, call, owner);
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

std::vector<Tuning> to_tuning(nb::handle entries) {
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

Experts to_experts(nb::handle spec) {
  constexpr const char* kCall = "Experts";
  Fields fields(spec, kCall);
  const nb::handle gate = fields.next();
  const nb::handle up = fields.next();
  const Weight down = to_weight(fields.next(), kCall, "down.");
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
  if (up.is_none()) return {to_weight(gate, kCall, "gate_up."), down, options};
  return {to_weight(gate, kCall, "gate."), to_weight(up, kCall, "up."), down, options};
}

Router to_router(nb::handle spec) {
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

CallOptions to_options(nb::handle spec, const char* call) {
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

/// Runs Python's pending signal handlers, and throws what they raise, such as KeyboardInterrupt.
void handle_signals() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Calls run(context) without the interpreter lock.
template <class Run>
auto on_device(Device device, Run run) {
  Context context = torch().context(device);
  if (device.kind == DeviceKind::cpu) context.between_chunks = handle_signals;
  const nb::gil_scoped_release unlocked;
  return run(context);
}

/// `workspace` is a tensor, or a function from a number of bytes to one.
nb::object take_workspace(nb::handle workspace, const Experts& experts, const Tensor& x,
                          std::int64_t top_k) {
  if (PyCallable_Check(workspace.ptr()) == 0) return nb::borrow(workspace);
  std::int64_t tokens = 1;
  for (int axis = 0; axis + 1 < x.rank; ++axis) tokens *= x.shape[axis];
  std::size_t bytes = 0;
  try {
    bytes = experts.workspace_bytes(tokens, top_k);
  } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): the call names the argument.
  }
  return workspace(bytes);
}

/// `tensors` is (x, ids, weights, out), or (x, logits, out) when there is a `router_spec`.
void run_with(nb::handle experts_spec, nb::handle router_spec, nb::handle tensors,
              nb::handle options_spec, nb::handle workspace, const Meanwhile* meanwhile) {
  const bool routes = !router_spec.is_none();
  const char* call = routes ? "moe" : "experts";
  const Experts experts = to_experts(experts_spec);
  const std::optional router = routes ? std::optional(to_router(router_spec)) : std::nullopt;
  const CallOptions options = to_options(options_spec, call);
  Fields fields(tensors, call);
  const Tensor x = fields.tensor("x");
  const Tensor routing = fields.tensor(routes ? "logits" : "ids");
  const Tensor weights = routes ? Tensor{} : fields.tensor("weights");
  const Tensor out = fields.tensor("out");

  const std::int64_t top_k =
      router ? router->top_k() : routing.shape[std::max(routing.rank, 1) - 1];
  const nb::object scratch = take_workspace(workspace, experts, x, top_k);
  const Tensor memory = torch().view(scratch, call, "workspace");
  on_device(experts.device(), [&](Context context) {
    context.meanwhile = meanwhile;
    if (router) {
      moe(x, routing, *router, experts, out, memory, options, context);
    } else {
      experts(x, routing, weights, out, memory, options, context);
    }
  });
}

void run(nb::handle experts_spec, nb::handle router_spec, nb::handle tensors,
         nb::handle options_spec, nb::handle workspace) {
  run_with(experts_spec, router_spec, tensors, options_spec, workspace, nullptr);
}

/// A Python function as the work of a Meanwhile.
struct Errand {
  nb::handle function;
  nb::object result{};
  std::exception_ptr error{};

  static void work(void* argument) noexcept {
    Errand& errand = *static_cast<Errand*>(argument);
    const nb::gil_scoped_acquire locked;
    try {
      errand.result = errand.function();
    } catch (...) {
      errand.error = std::current_exception();
    }
  }
};

/// Runs experts on the CPU and returns function(), as Meanwhile says. `finished` is an int32 there.
nb::object run_beside(nb::handle experts_spec, nb::handle tensors, nb::handle options_spec,
                      nb::handle workspace, nb::handle function, nb::handle finished) {
  Errand errand{function};
  auto* flag = static_cast<std::uint32_t*>(torch().view(finished, "experts", "finished").data);
  const Meanwhile meanwhile{Errand::work, &errand, flag};
  *flag = 0;
  run_with(experts_spec, nb::none(), tensors, options_spec, workspace, &meanwhile);
  if (errand.error) std::rethrow_exception(errand.error);
  *flag = 1;  // With no tokens, nothing has set it or called the function.
  return errand.result.is_valid() ? errand.result : function();
}

/// try_send for tuples of tensors or None. Anything else, or None on one side alone, gives false.
bool send(const nb::tuple& sources, const nb::tuple& targets, nb::handle anchor) {
  const Device device = torch().view(anchor, "Hybrid", "x").device;
  std::vector<Transfer> transfers;
  transfers.reserve(targets.size());
  for (std::size_t index = 0; index < targets.size(); ++index) {
    const nb::object source = sources[index];
    const nb::object target = targets[index];
    if (source.is_none() && target.is_none()) continue;
    try {
      transfers.push_back({torch().view(source, "", ""), torch().view(target, "", "")});
    } catch (const std::invalid_argument&) {
      return false;
    }
  }
  return on_device(device,
                   [&](const Context& context) { return try_send(transfers, device, context); });
}

void run_grouped(nb::handle experts_spec, nb::handle tensors, nb::handle workspace) {
  const Experts experts = to_experts(experts_spec);
  Fields fields(tensors, "grouped");
  const Tensor x = fields.tensor("x");
  const std::optional<Tensor> starts = fields.optional_tensor("starts");
  const Tensor counts = fields.tensor("counts");
  const std::optional<Tensor> x_scale = fields.optional_tensor("x_scale");
  const Tensor out = fields.tensor("out");
  const nb::object scratch = take_workspace(workspace, experts, x, 1);
  const Tensor memory = torch().view(scratch, "grouped", "workspace");
  on_device(experts.device(), [&](const Context& context) {
    experts.grouped(x, starts, counts, out, memory, x_scale, context);
  });
}

void run_sort(nb::handle tensors, std::int64_t num_experts, std::int64_t align) {
  Fields fields(tensors, "sort");
  const Tensor ids = fields.tensor("ids");
  const Sorted out{fields.tensor("slots"), fields.tensor("starts"), fields.tensor("counts")};
  const Tensor workspace = fields.tensor("workspace");
  on_device(ids.device, [&](const Context& context) {
    sort(ids, num_experts, out, workspace, align, context);
  });
}

void run_reference(nb::handle experts_spec, nb::handle tensors, nb::handle options_spec) {
  const Experts experts = to_experts(experts_spec);
  const CallOptions options = to_options(options_spec, "reference");
  Fields fields(tensors, "reference");
  const std::array views = {fields.tensor("x"), fields.tensor("ids"), fields.tensor("weights"),
                            fields.tensor("out")};
  on_device({}, [&](const Context& context) {
    reference(experts, views[0], views[1], views[2], views[3], options, context);
  });
}

void route(nb::handle router_spec, nb::handle tensors) {
  const Router router = to_router(router_spec);
  Fields fields(tensors, "router");
  const std::array views = {fields.tensor("logits"), fields.tensor("ids"),
                            fields.tensor("weights")};
  on_device(views[0].device,
            [&](const Context& context) { router(views[0], views[1], views[2], context); });
}

bool project(nb::handle tensors) {
  Fields fields(tensors, "logits");
  const std::array views = {fields.tensor("x"), fields.tensor("weight"), fields.tensor("logits")};
  return on_device(views[0].device, [&](const Context& context) {
    return try_logits(views[0], views[1], views[2], context);
  });
}

void translate(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& wrong_type) {
    PyErr_SetString(PyExc_TypeError, wrong_type.what());
  }
}

void define(nb::module_& module) {
  torch();
  nb::register_exception_translator(translate);
  module.def("version", version);
  module.def("built_with_cuda", built_with_cuda);
  module.def("cpu_isa", cpu_isa);
  module.def("check_weight",
             [](nb::handle spec) { return static_cast<int>(check(to_weight(spec, "Weight"))); });
  module.def("check_experts", [](nb::handle spec) { to_experts(spec); });
  module.def("check_router", [](nb::handle spec) { to_router(spec); });
  module.def("explain", [](nb::handle spec, std::int64_t tokens, std::int64_t top_k) {
    const Plan plan = to_experts(spec).explain(tokens, top_k);
    const Tuning& chosen = plan.choices;
    return nb::make_tuple(plan.kernel, static_cast<int>(plan.precision), plan.workspace_bytes,
                          plan.chunk_tokens, plan.reason,
                          nb::make_tuple(chosen.decode, chosen.pair_blocks, chosen.sort_x,
                                         chosen.keep_in_l2, chosen.combine_early));
  });
  module.def("workspace_bytes", [](nb::handle spec, std::int64_t tokens, std::int64_t top_k) {
    return to_experts(spec).workspace_bytes(tokens, top_k);
  });
  module.def("run", run, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def("run_beside", run_beside);
  module.def("send", send);
  module.def("grouped", run_grouped);
  module.def("sort", run_sort);
  module.def("sort_sizes", [](std::int64_t ids, std::int64_t num_experts, std::int64_t align) {
    const SortSizes sizes = sort_sizes(ids, num_experts, align);
    return nb::make_tuple(sizes.slots, sizes.workspace_bytes);
  });
  module.def("reference", run_reference);
  module.def("route", route);
  module.def("try_logits", project);
  module.def("quantize", [](nb::handle tensor, nb::handle spec, bool search) {
    const Tensor values = torch().view(tensor, "quantize", "tensor");
    const Weight into = to_weight(spec, "quantize");
    const Scaling scaling = search ? Scaling::search : Scaling::extremes;
    on_device(values.device,
              [&](const Context& context) { quantize(values, into, context, scaling); });
  });
  module.def("dequantize", [](nb::handle spec, nb::handle tensor) {
    const Weight weight = to_weight(spec, "dequantize");
    const Tensor out = torch().view(tensor, "dequantize", "out");
    on_device(out.device, [&](const Context& context) { dequantize(weight, out, context); });
  });
  module.def("read_probe", [](nb::handle tensor) {
    const Tensor buffer = torch().view(tensor, "read_probe", "buffer");
    on_device(buffer.device, [&](const Context& context) { read_probe(buffer, context); });
  });
  module.def("cpu_arithmetic_probe", [](int format, int precision) {
    return on_device({}, [&](const Context& context) {
      return cpu_arithmetic_probe(static_cast<Format>(format), static_cast<Precision>(precision),
                                  context);
    });
  });
}

}  // namespace
}  // namespace octomoe::python

NB_MODULE(_native, module) { octomoe::python::define(module); }  // NOLINT: nanobind's own macro.
