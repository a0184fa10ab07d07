"""vLLM's whole MoE layer on a GPU, on one of its back ends, holding a copy of our weights."""

import functools
import os
import tempfile
from typing import Any

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.v1.worker import workspace

import octomoe as om
from octomoe.bench.data import stacked_weights
from octomoe.bench.serving.comparison import ENVIRONMENT
from octomoe.bench.shapes import GROUP, Shape

_MOST_TOKENS = 16384
_FOLDER = tempfile.TemporaryDirectory()


class _NoModel:
    """Some back ends look at the model's configuration, and find nothing special in this one."""

    dtype = torch.bfloat16

    def __getattr__(self, name: str) -> Any:
        return self if name in ("hf_config", "hf_text_config") else None


@functools.cache
def _start() -> None:
    os.environ |= ENVIRONMENT
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{_FOLDER.name}/ranks", 0, "gloo")
        distributed.initialize_model_parallel()
    workspace.init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))


def _compressed(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> Any:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def _quantization(shape: Shape) -> Any:
    """vLLM's configuration for a checkpoint with such weights."""
    format = shape.format
    described: dict[str, Any] | None = None
    if format == "bf16":
        return None
    if format == "mxfp4":
        described = {"quant_method": "gpt_oss_mxfp4" if shape.gpt_oss else "mxfp4"}
    elif format == "int4":
        groups = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
        described = _compressed("pack-quantized", groups, None)
    elif format in ("fp8", "int8") and shape.scales == "channel":
        number = {"num_bits": 8, "type": "float" if format == "fp8" else "int"}
        weights, inputs = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
        described = _compressed(f"{number['type']}-quantized", number | weights, number | inputs)
    elif format == "fp8":
        block = {"weight_block_size": [128, 128]} if shape.scales == "block" else {}
        described = {"quant_method": "fp8", "activation_scheme": "dynamic", **block}
    if described is None:
        raise ValueError(f"vLLM reads no {format} weights with a scale for each {shape.scales}")
    return get_quantization_config(described["quant_method"]).from_config(described)


def _place(target: Tensor, source: Tensor, parts: int) -> None:
    """Copies each of the `parts` of the rows to the start of its own, which may be padded."""
    if source.dim() == 1:  # A scale for each tensor.
        target.view(len(source), -1).copy_(source[:, None])
        return
    if target.dtype == torch.int32:
        target = target.view(torch.uint8)
    target.view(torch.uint8).zero_()
    source = source.view(*source.shape, *(1,) * (target.dim() - source.dim()))
    for whole, part in zip(target.chunk(parts, 1), source.chunk(parts, 1), strict=True):
        whole[tuple(map(slice, part.shape))] = part


class Layer:
    def __init__(self, experts: om.Experts, shape: Shape, backend: str) -> None:
        _start()
        gate_up, down = stacked_weights(experts)
        config = self._config = VllmConfig()
        config.scheduler_config.max_num_batched_tokens = _MOST_TOKENS
        config.parallel_config.enable_expert_parallel = shape.local_experts < shape.experts
        config.kernel_config.moe_backend = backend
        object.__setattr__(config, "model_config", _NoModel())
        with set_current_vllm_config(config), down.data.device:
            self._layer = FusedMoEFactory(
                shape.experts,
                shape.top_k,
                shape.hidden,
                shape.intermediate,
                params_dtype=torch.bfloat16,
                quant_config=_quantization(shape),
                tp_size=shape.experts // shape.local_experts,  # Expert-parallel ranks; we are 0.
                prefix="model.layers.0.mlp.experts",
                has_bias=shape.gpt_oss,
                activation="swigluoai" if shape.gpt_oss else "silu",
            )
            routed = self._layer.routed_experts
            for name, parameter in routed.named_parameters():
                matrix, _, part = name.partition("_")
                weight = gate_up if matrix == "w13" else down
                tensors = {"weight": weight.data, "weight_scale": weight.scale, "bias": weight.bias}
                source = tensors.get(part.removesuffix("_packed").removesuffix("_inv"))
                if source is not None:
                    halves = weight is gate_up and experts.layout == "gate_up"
                    _place(parameter.data, source, 2 if halves else 1)
            routed.quant_method.process_weights_after_loading(routed)

    def from_logits(self, x: Tensor, logits: Tensor) -> Tensor:
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            result: Tensor = self._layer(x, logits)
        return result

    def from_ids(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routed, hidden = self._layer.routed_experts, x.shape[1]
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            x = self._layer._maybe_pad_hidden_states(None, x)[0]
            result: Tensor = routed.quant_method.apply(routed, x, weights, ids, None, None)
        return result[:, :hidden]
