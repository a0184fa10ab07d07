#include "hybrid.h"

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "api/internal.h"
#include "dlpack.h"
#include "kept_experts.h"
#include "signals.h"
#include "specs.h"
#include "workspace.h"

namespace octomoe::python {
namespace {

constexpr const char* kCall = "Hybrid";

/// References that threads have let go which must not wait for the interpreter's lock.
class Released {
 public:
  static void add(PyObject* object) {
    const std::scoped_lock lock(own().mutex_);
    own().objects_.push_back(object);
    if (!own().is_scheduled_ && Py_IsInitialized() != 0) {
      own().is_scheduled_ = Py_AddPendingCall(drop, nullptr) == 0;
    }
  }

 private:
  static Released& own() {
    static Released& instance = *new Released;  // A graph may end during the exit.
    return instance;
  }

  static int drop(void* /*unused*/) {
    std::vector<PyObject*> objects;
    {
      const std::scoped_lock lock(own().mutex_);
      objects.swap(own().objects_);
      own().is_scheduled_ = false;
    }
    for (PyObject* object : objects) Py_DECREF(object);
    return 0;
  }

  std::mutex mutex_;
  std::vector<PyObject*> objects_;
  bool is_scheduled_ = false;
};

/// `host` is (experts, uses, threads, patience_s), and `tensors` (x, ids, weights, out).
void run_hybrid(KeptExperts* gpu, const nb::tuple& host, nb::handle tensors,
                nb::handle options_spec, nb::handle workspace, bool is_captured) {
  const auto gpu_experts = gpu != nullptr ? gpu->current() : nullptr;
  Fields own(host, kCall);
  api::HostSide side{.experts = own.value<KeptExperts*>()->current()};
  if (const std::optional<Tensor> uses = own.optional_tensor("uses")) {
    side.uses = {static_cast<std::int64_t*>(uses->data), static_cast<std::size_t>(uses->shape[0])};
  }
  side.threads = own.value<int>();
  side.patience_s = own.value<double>();
  if (is_captured) side.owner = std::shared_ptr<PyObject>(host.inc_ref().ptr(), Released::add);

  Fields fields(tensors, kCall);
  const Tensor x = fields.tensor("x");
  const Device device = gpu_experts ? gpu_experts->device() : x.device;
  Workspace scratch(workspace, kCall, device);
  Workspace host_scratch(nb::none(), kCall, {});
  Allocation sums;
  const api::HybridCall call{.gpu_experts = gpu_experts.get(),
                             .host = std::move(side),
                             .x = x,
                             .ids = fields.tensor("ids"),
                             .weights = fields.tensor("weights"),
                             .out = fields.tensor("out"),
                             .options = to_options(options_spec, kCall),
                             .workspace = std::ref(scratch),
                             .host_workspace = std::ref(host_scratch),
                             .gpu_sums =
                                 [&](std::size_t bytes) {
                                   const auto size = static_cast<std::int64_t>(bytes);
                                   sums = torch().allocate(device, size);
                                   return Tensor::contiguous(sums->tensor.data, DType::uint8,
                                                             {size}, device);
                                 },
                             .shared_workspace = workspace.is_none() ? nullptr : scratch(0).data,
                             .is_captured = is_captured,
                             .between_chunks = handle_signals};
  const Context context = torch().context(device);
  const nb::gil_scoped_release unlocked;
  api::run_hybrid(call, context);
}

}  // namespace

void define_hybrid(nb::module_& module) {
  module.def("run_hybrid", run_hybrid, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
}

}  // namespace octomoe::python
