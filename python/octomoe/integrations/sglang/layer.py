"""Which of SGLang's layers run on octomoe, and their call.

SGLang creates and loads a layer's parameters in the checkpoint's form. What repacks or requantises
them comes after, and is left out.
"""

import logging
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.runtime_context import get_device, get_exec, get_lora
from sglang.srt.utils import is_cuda

from octomoe.compat.sglang import fused_experts_impl
from octomoe.compat.sglang.config import gating_of, options_of
from octomoe.integrations import _plugins
from octomoe.integrations._plugins import leave_if

_logger = logging.getLogger("sglang.octomoe")

#: Their `get_triton_quant_info` describes the parameters as they were loaded.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "W8A8Int8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
)

#: SGLang's TritonMoeQuantInfo has these under other names than its functions do.
_RENAMED = {"w1": "w13_weight", "w2": "w2_weight", "b1": "b13", "w1_scale": "w13_scale"}
_SAME = ("b2", "w2_scale", "use_fp8_w8a8", "use_int8_w8a8", "block_shape", "w2_block_shape")


def consider(layer: Any) -> None:
    """Takes a new FusedMoE, or says why not."""
    name = layer.layer_name or f"layer {layer.layer_id}"
    try:
        _check(layer)
    except _plugins.Unsupported as reason:
        _logger.warning(_plugins.LEAVES, name, reason)
        return
    # The method keeps its class, which models and loaders look at.
    layer.quant_method.process_weights_after_loading = lambda _: None
    layer.quant_method.apply = _apply
    _logger.info(_plugins.TAKES, name, f"{layer.w2_weight.dtype} weights")


def _check(layer: Any) -> None:
    _plugins.check_device(get_device().device == "cpu", is_cuda())
    leave_if(type(layer) is not FusedMoE, f"its class is {type(layer).__name__}, not FusedMoE")
    runner, exchange = get_moe_runner_backend(), get_moe_a2a_backend()
    leave_if(not exchange.is_none(), f"--moe-a2a-backend is {exchange.value}, not none")
    leave_if(
        not (runner.is_auto() or runner.is_triton()),
        f"--moe-runner-backend is {runner.value}, not auto or triton",
    )
    leave_if(get_lora().enable_lora or get_lora().lora_paths, "LoRA is enabled")
    deterministic = get_exec().deterministic.enable_deterministic_inference
    leave_if(deterministic, "deterministic inference is enabled")
    _check_weights(layer)
    config = layer.moe_runner_config
    leave_if(config.no_combine_rows, "the model wants its experts' rows in the runner's own order")
    with _plugins.leaving_if_refused():
        numbers = (
            config.gemm1_alpha,
            config.gemm1_beta,
            config.gemm1_clamp_limit,
            config.swiglu_limit,
        )
        gating_of(config.activation, config.is_gated, *numbers, config.gate_up_interleaved)


def _check_weights(layer: Any) -> None:
    method = layer.quant_method
    is_compressed = type(method).__name__ == "CompressedTensorsFusedMoEMethod"
    name = type(layer.scheme if is_compressed else method).__name__
    leave_if(name not in _METHODS, f"the plugin does not read the weights of {name}")
    if name == "Fp8MoEMethod":
        leave_if(method.use_mxfp8 or method.is_fp4_expert, "the weights are MXFP8 or FP4")
        leave_if(not method.quant_config.is_checkpoint_fp8_serialized, "it quantises while loading")
        # The scales' shape would not always tell this from halves that were blocked alone.
        rows = (method.weight_block_size or [1])[0]
        leave_if(layer.intermediate_size_per_partition % rows, "gate and up share a scale block")


def _apply(layer: Any, dispatch_output: Any) -> Any:
    x, (weights, ids, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    info = layer.quant_method.get_triton_quant_info(layer)
    given = {name: getattr(info, _RENAMED.get(name, name)) for name in (*_RENAMED, *_SAME)}
    # Without filter_expert, "gelu" is the exact one, as it now always is in SGLang.
    given |= options_of(layer.moe_runner_config) | {"filter_expert": False}
    if not x.is_cuda:  # There SGLang's models apply the factor themselves, and read x again.
        given |= {"routed_scaling_factor": None, "inplace": False}
    result = fused_experts_impl(x, topk_weights=weights, topk_ids=ids, **given)
    return StandardCombineInput(hidden_states=result)
