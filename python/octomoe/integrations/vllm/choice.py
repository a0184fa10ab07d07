"""Which of vLLM's layers run on octomoe."""

from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.platforms import current_platform

from octomoe.compat.vllm.config import gating_of
from octomoe.integrations import _plugins
from octomoe.integrations._plugins import leave_if
from octomoe.integrations.vllm.method import OctomoeMethod
from octomoe.integrations.vllm.weights import Scheme

_logger = init_logger("vllm.octomoe")
_own_method = RoutedExperts._get_quant_method


def install() -> None:
    """`register_oot` would miss the models' own subclasses, which the log must mention too."""
    RoutedExperts._get_quant_method = _method


def _method(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
    try:
        _check(layer, moe)
        with _plugins.leaving_if_refused():
            gating = gating_of(moe.activation, moe.swiglu_alpha, moe.swiglu_beta, moe.swiglu_limit)
        with skip_checkpoint_backend_selection():  # vLLM may have no kernel of its own for it.
            scheme = Scheme.of(_own_method(layer, prefix, quant_config, moe))
    except _plugins.Unsupported as reason:
        _logger.warning(_plugins.LEAVES, prefix, reason)
        return _own_method(layer, prefix, quant_config, moe)
    _logger.info(_plugins.TAKES, prefix, scheme)
    return OctomoeMethod(moe, scheme, gating)


def _check(layer: Any, moe: Any) -> None:
    _plugins.check_device(current_platform.is_cpu(), current_platform.is_cuda())
    parallel = moe.moe_parallel_config
    leave_if(type(layer) is not RoutedExperts, f"{type(layer).__name__} is the model's own class")
    leave_if(moe.moe_backend != "auto", f"--moe-backend {moe.moe_backend} was asked for")
    leave_if(moe.is_lora_enabled, "LoRA is enabled")
    leave_if(moe.qat_activation_key, "the model was trained with its own activation quantiser")
    leave_if(
        parallel.use_passthrough_all2all
        or (parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels),
        f"--all2all-backend is {parallel.all2all_backend}, not allgather_reducescatter",
    )
