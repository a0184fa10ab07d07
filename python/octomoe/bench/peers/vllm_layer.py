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
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

import octomoe as om
from octomoe.bench import quantization
from octomoe.bench.data import stacked_weights
from octomoe.bench.serving.comparison import kernel_of
from octomoe.bench.serving.runs import ENVIRONMENT
from octomoe.bench.shapes import Shape

_MOST_TOKENS = 16384
_FOLDER = tempfile.TemporaryDirectory()


class NoModel:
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


def _quantization(shape: Shape) -> Any:
    described = quantization.of_layer(shape)
    return described and get_quantization_config(described["quant_method"]).from_config(described)


def _sources(weight: om.Weight, *, is_plugin: bool) -> dict[str, Tensor | None]:
    """By vLLM's names. The plugin inverts compressed-tensors' global scale as it is loaded."""
    overall = weight.global_scale
    return {
        "weight": weight.data,
        "weight_scale": weight.scale,
        "weight_global_scale": overall if overall is None or is_plugin else 1 / overall,
        "bias": weight.bias,
    }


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
        object.__setattr__(config, "model_config", NoModel())
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(torch.bfloat16),
            down.data.device,
        ):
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
            is_plugin = type(routed.quant_method).__module__.startswith("octomoe.")
            if backend == "octomoe" and not is_plugin:
                raise ValueError("the plugin is not installed, or left the layer to the engine")
            for name, parameter in routed.named_parameters():
                matrix, _, part = name.partition("_")
                weight = gate_up if matrix == "w13" else down
                tensors = _sources(weight, is_plugin=is_plugin)
                source = tensors.get(part.removesuffix("_packed").removesuffix("_inv"))
                if source is not None:
                    halves = weight is gate_up and experts.layout == "gate_up"
                    _place(parameter.data, source, 2 if halves else 1)
            routed.quant_method.process_weights_after_loading(routed)
        self.kernel = kernel_of(routed)
        #: A monolithic kernel of vLLM's, such as its default for gpt-oss, does its own top-k.
        self.takes_ids = is_plugin or not routed.quant_method.is_monolithic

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
