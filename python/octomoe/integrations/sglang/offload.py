"""Where `OCTOMOE_GPU_BYTES` meets SGLang: building, loading and stepping a model."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.utils import current_moe_backends
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_parallel

from octomoe.integrations import _budget
from octomoe.integrations._budget import Offload, refuse_if

logger = logging.getLogger("sglang.octomoe")

_EXECUTOR = "sglang.srt.model_executor"
_UPDATER = f"{_EXECUTOR}.model_runner_components.weight_updater.WeightUpdater"
#: These may write parameters, and not process them afterwards.
_UPDATES = (
    "update_weights_from_tensor",
    "load_weights_from_distributed",
    "update_weights_from_ipc",
)


def install() -> None:
    register, loader = HookRegistry.register, "sglang.srt.model_loader.loader"
    register(f"{loader}._initialize_model", lambda *_, **__: _budget.settle(logger), HookType.AFTER)
    register(f"{loader}.device_loading_context", _loading, HookType.AROUND)
    forward = f"{_EXECUTOR}.model_runner.ModelRunner.forward"
    register(forward, lambda *_, **__: _budget.step(), HookType.BEFORE)
    for update in _UPDATES:
        register(f"{_UPDATER}.{update}", lambda *_, **__: _budget.mark_all_stale(), HookType.BEFORE)
    # In a graph, a long prompt could not stream the host's experts.
    default = f"{_EXECUTOR}.cuda_graph_config.default_prefill_backend"
    register(default, lambda: "disabled", HookType.REPLACE)


def _loading(own: Callable[..., Any], module: Any, device: torch.device) -> Any:
    """SGLang would bring parameters that are on the host to the GPU, to process them there."""
    return contextlib.nullcontext(module) if hasattr(module, "octomoe") else own(module, device)


def new_offload(layer: Any, device: torch.device) -> Offload:
    options, parallel = get_exec(), get_parallel()
    refuse_if(not current_moe_backends().a2a_backend.is_none(), "--moe-a2a-backend")
    refuse_if(options.moe.enable_eplb, "--enable-eplb")
    refuse_if(options.offload.cpu_offload_gb > 0, "--cpu-offload-gb")
    refuse_if(options.offload.offload_group_size > 0, "--offload-group-size")
    ranks = max(parallel.tp_size * parallel.pp_size // parallel.nnodes, 1)
    return Offload(layer, device, ranks, logger)


@contextlib.contextmanager
def with_threads(offload: Offload | None) -> Iterator[None]:
    """SGLang leaves PyTorch one thread, since it expects the weights to be on the GPU."""
    if offload is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(offload.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
