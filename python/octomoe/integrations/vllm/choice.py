"""Which of vLLM's layers run on octomoe."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.platforms import current_platform

from octomoe.compat.vllm.config import gating_of
from octomoe.integrations import _budget, _plugins
from octomoe.integrations._plugins import leave_if
from octomoe.integrations.vllm import BACKEND, VARIABLE, method, schemes, switch

#: The classes that compute nothing of their own, with the formats in which they load our weights.
_LAYERS = {"RoutedExperts": None, "GptOssRoutedExperts": (None, "mxfp4")}
_EXCHANGES = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
)

summary = _plugins.Summary(init_logger("vllm.octomoe"))
_own_method = RoutedExperts._get_quant_method
_own_runner_init = MoERunner.__init__


def install() -> None:
    """`register_oot` would miss the models' own subclasses."""
    RoutedExperts._get_quant_method = _method
    MoERunner.__init__ = _runner_init


def _method(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
    if switch.chosen_backend() == BACKEND or _plugins.is_on(VARIABLE):
        try:
            return _ours(layer, prefix, quant_config, moe)
        except _plugins.Unsupported as reason:
            summary.leaves(prefix, reason)
    return _own_method(layer, prefix, quant_config, moe)


def _ours(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
    _check(layer, moe)
    swiglu = (moe.swiglu_alpha, moe.swiglu_beta, moe.swiglu_limit)
    situ = (moe.activation_situ_beta, moe.activation_situ_linear_beta)
    with _plugins.leaving_if_refused():
        gating = gating_of(moe.activation, *swiglu, *situ)
    try:
        with skip_checkpoint_backend_selection():  # vLLM may have no kernel of its own for it.
            own = _own_method(layer, prefix, quant_config, moe)
    except AssertionError:  # compressed-tensors' integers by channel insist on having one.
        own = _own_method(layer, prefix, quant_config, moe)
    scheme, name = schemes.of(own), type(layer).__name__
    formats = _LAYERS[name]
    leave_if(formats and scheme.format not in formats, f"{name} has its own loader for {scheme}")
    summary.takes(prefix, scheme)
    ours = method.in_place_of(own, scheme, gating)
    if _budget.gpu_bytes() is not None:
        from octomoe.integrations.vllm import offload  # It imports much of vLLM.

        offload.attach(layer, ours)
    return ours


def _check(layer: Any, moe: Any) -> None:
    backend = switch.chosen_backend()
    leave_if(backend != BACKEND, f"--moe-backend {backend} was asked for")
    _plugins.check_device(current_platform.is_cpu(), current_platform.is_cuda())
    leave_if(
        type(layer).__name__ not in _LAYERS, f"{type(layer).__name__} is the model's own class"
    )
    leave_if(type(moe) is not FusedMoEConfig, f"{type(moe).__name__} is the model's own class")
    leave_if(moe.is_lora_enabled, "LoRA is enabled")
    elastic = get_current_vllm_config().parallel_config.enable_elastic_ep
    leave_if(elastic, "elastic expert parallelism is enabled")
    parallel = moe.moe_parallel_config
    leave_if(
        parallel.use_all2all_kernels and parallel.all2all_backend not in _EXCHANGES,
        f"--all2all-backend is {parallel.all2all_backend}, not one of {', '.join(_EXCHANGES)}",
    )


def _runner_init(runner: Any, *args: Any, **kwargs: Any) -> None:
    _own_runner_init(runner, *args, **kwargs)
    if isinstance(ours := runner.routed_experts.quant_method, method.Method):
        ours.join(runner)
