// octomoe._native: the C++ interface, for the Python package's own use.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <functional>

#include "api/internal.h"
#include "dlpack.h"
#include "hybrid.h"
#include "kept_experts.h"
#include "octomoe/octomoe.h"
#include "signals.h"
#include "specs.h"
#include "workspace.h"

namespace octomoe::python {
namespace {

/// Calls run(context) without the interpreter lock.
template <class Run>
auto on_device(Device device, Run run) {
  Context context = torch().context(device);
  if (device.kind == DeviceKind::cpu) context.between_chunks = handle_signals;
  const nb::gil_scoped_release unlocked;
  return run(context);
}

/// `tensors` is (x, ids, weights, out), or (x, logits, out) when there is a `router_spec`.
void run(KeptExperts& kept, nb::handle router_spec, nb::handle tensors, nb::handle options_spec,
         nb::handle workspace) {
  const bool routes = !router_spec.is_none();
  const char* call = routes ? "moe" : "experts";
  const auto experts = kept.current();
  const std::optional router = routes ? std::optional(to_router(router_spec)) : std::nullopt;
  const CallOptions options = to_options(options_spec, call);
  Fields fields(tensors, call);
  const Tensor x = fields.tensor("x");
  const Tensor routing = fields.tensor(routes ? "logits" : "ids");
  const Tensor weights = routes ? Tensor{} : fields.tensor("weights");
  const Tensor out = fields.tensor("out");

  Workspace scratch(workspace, call, experts->device());
  on_device(experts->device(), [&](const Context& context) {
    if (router) {
      api::run_routed(*experts, x, routing, *router, out, std::ref(scratch), options, context);
    } else {
      api::run(*experts, x, routing, weights, out, std::ref(scratch), options, context);
    }
  });
}

/// api::check_call, for experts on the device of the tensor `anchor`. `tensors` is (x,
/// ids, weights, out).
void check_call(const char* call, KeptExperts& kept, nb::handle anchor, nb::handle tensors,
                nb::handle options_spec, nb::handle workspace, std::size_t workspace_bytes) {
  const std::optional<Tensor> scratch =
      workspace.is_none() ? std::nullopt
                          : std::optional(torch().view(workspace, call, "workspace"));
  Fields fields(tensors, call);
  const std::array views = {fields.tensor("x"), fields.tensor("ids"), fields.tensor("weights"),
                            fields.tensor("out")};
  api::check_call(call, *kept.current(), torch().view(anchor, call, "x").device, views[0], views[1],
                  views[2], views[3], to_options(options_spec, call), scratch, workspace_bytes);
}

void run_grouped(KeptExperts& kept, nb::handle tensors, nb::handle workspace) {
  const auto experts = kept.current();
  Fields fields(tensors, "grouped");
  const Tensor x = fields.tensor("x");
  const std::optional<Tensor> starts = fields.optional_tensor("starts");
  const Tensor counts = fields.tensor("counts");
  const std::optional<Tensor> x_scale = fields.optional_tensor("x_scale");
  const Tensor out = fields.tensor("out");
  Workspace scratch(workspace, "grouped", experts->device());
  on_device(experts->device(), [&](const Context& context) {
    api::run_grouped(*experts, x, starts, counts, out, std::ref(scratch), x_scale, context);
  });
}

void run_sort(nb::handle tensors, std::int64_t num_experts, std::int64_t align) {
  Fields fields(tensors, "sort");
  const Tensor ids = fields.tensor("ids");
  const Sorted out{fields.tensor("slots"), fields.tensor("starts"), fields.tensor("counts")};
  Workspace scratch(nb::none(), "sort", ids.device);
  on_device(ids.device, [&](const Context& context) {
    sort(ids, num_experts, out, scratch(sort_sizes(0, num_experts, align).workspace_bytes), align,
         context);
  });
}

void run_reference(KeptExperts& kept, nb::handle tensors, nb::handle options_spec) {
  const auto experts = kept.current();
  const CallOptions options = to_options(options_spec, "reference");
  Fields fields(tensors, "reference");
  const std::array views = {fields.tensor("x"), fields.tensor("ids"), fields.tensor("weights"),
                            fields.tensor("out")};
  on_device({}, [&](const Context& context) {
    reference(*experts, views[0], views[1], views[2], views[3], options, context);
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

bool project_any(nb::handle tensors, bool batch_invariant) {
  Fields fields(tensors, "layer");
  const Tensor x = fields.tensor("x");
  const Tensor weight = fields.tensor("router_weight");
  const std::optional<Tensor> bias = fields.optional_tensor("router_bias");
  const Tensor logits = fields.tensor("logits");
  return on_device(x.device, [&](const Context& context) {
    return api::try_any_logits(x, weight, bias, logits, batch_invariant, context);
  });
}

/// `tensors` is (x, router_weight, router_bias, shared_gate, shared_out, padding, out).
bool try_block(KeptExperts& kept, KeptExperts& kept_shared, nb::handle router_spec,
               nb::handle tensors, float shared_scale, bool rounds_logits) {
  const auto experts = kept.current();
  const auto shared = kept_shared.current();
  Fields fields(tensors, "layer");
  const Tensor x = fields.tensor("x");
  const api::Block block{.router_weight = fields.tensor("router_weight"),
                         .router_bias = fields.optional_tensor("router_bias"),
                         .logits_dtype = rounds_logits ? DType::bf16 : DType::fp32,
                         .router = to_router(router_spec),
                         .shared = shared.get(),
                         .shared_gate = fields.optional_tensor("shared_gate"),
                         .shared_scale = shared_scale,
                         .shared_out = fields.optional_tensor("shared_out"),
                         .padding = fields.optional_tensor("padding")};
  const Tensor out = fields.tensor("out");
  Workspace scratch(nb::none(), "layer", experts->device());
  return on_device(experts->device(), [&](const Context& context) {
    return api::try_block(*experts, block, x, out, std::ref(scratch), context);
  });
}

/// With the attributes of `_arguments.refusal`.
void raise_as(nb::handle type, const ArgumentError& error) {
  const nb::object raised = type(error.what());
  if (!error.argument().empty()) {
    raised.attr("argument") = error.argument();
    raised.attr("problem") = error.problem();
  }
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void translate(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& wrong_type) {
    raise_as(PyExc_TypeError, wrong_type);
  } catch (const ValueError& wrong_value) {
    raise_as(PyExc_ValueError, wrong_value);
  }
}

void define_experts(const nb::module_& module) {
  static const PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(KeptExperts::traverse)}, {0, nullptr}};
  nb::class_<KeptExperts>(module, "Experts", nb::type_slots(slots))
      .def(nb::init<nb::tuple>())
      .def("check", [](KeptExperts& kept) { kept.current(); })
      .def("__reduce__", [](nb::handle self) {
        return nb::make_tuple(self.type(),
                              nb::make_tuple(nb::cast<const KeptExperts&>(self).spec()));
      });
}

void define(nb::module_& module) {
  torch();
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // A server's layers may well outlive the interpreter.
  define_experts(module);
  define_hybrid(module);
  module.def("version", version);
  module.def("built_with_cuda", built_with_cuda);
  module.def("cpu_isa", cpu_isa);
  module.def("check_weight",
             [](nb::handle spec) { return static_cast<int>(check(to_weight(spec, "Weight"))); });
  module.def("check_router", [](nb::handle spec) { to_router(spec); });
  module.def("explain", [](KeptExperts& kept, std::int64_t tokens, std::int64_t top_k) {
    const Plan plan = kept.current()->explain(tokens, top_k);
    const Tuning& chosen = plan.choices;
    return nb::make_tuple(plan.kernel, static_cast<int>(plan.precision), plan.workspace_bytes,
                          plan.chunk_tokens, plan.reason,
                          nb::make_tuple(chosen.decode, chosen.pair_blocks, chosen.sort_x,
                                         chosen.keep_in_l2, chosen.combine_early));
  });
  module.def("workspace_bytes", [](KeptExperts& kept, std::int64_t tokens, std::int64_t top_k) {
    return kept.current()->workspace_bytes(tokens, top_k);
  });
  module.def("run", run, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("check_call", check_call, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
  module.def("grouped", run_grouped, nb::arg(), nb::arg(), nb::arg().none());
  module.def("sort", run_sort);
  module.def("sort_sizes", [](std::int64_t ids, std::int64_t num_experts, std::int64_t align) {
    const SortSizes sizes = sort_sizes(ids, num_experts, align);
    return nb::make_tuple(sizes.slots, sizes.workspace_bytes);
  });
  module.def("reference", run_reference);
  module.def("route", route);
  module.def("try_logits", project);
  module.def("try_any_logits", project_any);
  module.def("try_block", try_block);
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
