"""transformers' models on octomoe: `register()` for its experts registry, or `patch(model)`."""

import dataclasses
import re
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from octomoe import _arguments as arguments
from octomoe import _ops
from octomoe._autograd import forbid_backward
from octomoe._module import HoldingModule
from octomoe._nests import map_tensors
from octomoe.checkpoint.loading import load
from octomoe.experts import Experts
from octomoe.hybrid import placement, slices
from octomoe.hybrid.experts import Hybrid
from octomoe.integrations._gating import recognise
from octomoe.weight import FORMATS, Weight, quantize

NAME = "octomoe"
Model = TypeVar("Model", bound=nn.Module)


def register() -> None:
    """Makes `experts_implementation="octomoe"` work. The weights stay the modules' own."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, _forward)


def patch(
    model: Model, gpu_bytes: int | None = None, *, counts: Any = None, format: str | None = None
) -> Model:
    """Has all of a model's experts run on octomoe, and returns it.

    Modules that the registry cannot reach are replaced, and their weights converted once.

    Args:
        gpu_bytes: What the routed experts of all blocks together may take on the GPU. The rest go
            to host memory, and stay there when the model is moved, as by `model.cuda()`.
        counts: `[blocks, experts]`: how often each is used. The most used go on the GPU.
        format: Also quantises 16-bit and FP32 experts, as `quantize` does by default, but INT4 in
            groups of 32. MXFP4 weights that transformers has expanded come back exactly.
    """
    arguments.instance("patch", "model", model, nn.Module)
    if format is not None:
        arguments.choice("patch", "format", format, FORMATS)
    placement.check_budget("patch", gpu_bytes, counts)
    # By name, so that each original is freed as it is replaced.
    names = [name for name, module in model.named_modules() if _has_experts(module)]
    if not names and not any(isinstance(module, HoldingModule) for module in model.modules()):
        raise ValueError(
            f"patch: model is a {type(model).__name__}, which has no experts that octomoe knows."
        )
    register()
    for name in names:
        module: Any = model.get_submodule(name)
        if type(module).__name__ == "Llama4TextMoe":
            model.set_submodule(name, _Llama4Block(module, format))
        elif type(module).__name__ == "Mxfp4GptOssExperts":
            model.set_submodule(name, ExpertsModule(_reloaded(model, name, module)))
        elif format is not None or gpu_bytes is not None:
            own = map_tensors(_experts_of(module), Tensor.detach)
            model.set_submodule(name, ExpertsModule(_quantized(own, format)))
        else:
            _describe(module)
            module.config._experts_implementation_internal = NAME
    if gpu_bytes is not None:
        _place(model, gpu_bytes, counts)
    return model


def _place(model: nn.Module, gpu_bytes: int, counts: object) -> None:
    blocks = [module for module in model.modules() if isinstance(module, HoldingModule)]
    experts: list[Any] = [block.experts for block in blocks]
    if any(isinstance(own, Hybrid) for own in experts):
        raise ValueError("patch: gpu_bytes was given, but the model's experts are already placed.")
    sizes = [(len(own.down.data), slices.expert_bytes(own)) for own in experts]
    del experts  # So that each original is freed as it is replaced.
    uses = placement.checked_counts("patch", counts, len(sizes), max(sizes)[0])
    for block, resident in zip(blocks, placement.choose(sizes, gpu_bytes, uses), strict=True):
        block._hold("experts", placement.split(cast(Experts, block.experts), resident))


class ExpertsModule(HoldingModule):
    """Stands for a module of experts."""

    experts: Experts | Hybrid

    def __init__(self, experts: Experts) -> None:
        super().__init__(experts=experts)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.experts(hidden_states, top_k_index, top_k_weights)


class _Llama4Block(HoldingModule):
    """The original runs every token through every expert."""

    experts: Experts | Hybrid

    def __init__(self, block: Any, format: str | None) -> None:
        own = block.experts
        layout, activation = recognise(
            own, lambda both: own.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1], gated=True
        )
        gate_up, down = (
            weight.detach().mT.contiguous() for weight in (own.gate_up_proj, own.down_proj)
        )
        super().__init__(
            experts=_quantized(Experts(gate_up, down, layout=layout, activation=activation), format)
        )
        self.router, self.shared_expert, self.top_k = block.router, block.shared_expert, block.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.experts(x, ids, weights, weight_on="input", add=self.shared_expert(x)), logits


def _has_experts(module: Any) -> bool:
    if type(module).__name__ == "Llama4TextMoe":
        return hasattr(module.experts, "gate_up_proj")
    return type(module).__name__ == "Mxfp4GptOssExperts" or hasattr(module, "is_transposed")


def _reloaded(model: Any, name: str, module: Any) -> Experts:
    """transformers has shuffled these for its own kernel, so they come from the checkpoint."""
    layer = int(re.findall(r"\d+", name)[-1])
    return cast(
        Experts, load(model.name_or_path, layer, device=module.down_proj_bias.device).experts
    )


def _quantized(experts: Experts, format: str | None) -> Experts:
    def convert(weight: Any) -> Weight:
        assert format is not None
        block = (1, 32) if format == "int4" else (128, 128)
        return dataclasses.replace(quantize(weight.data, format, block), bias=weight.bias)

    if format is None or experts.down.scale is not None:
        return experts
    return dataclasses.replace(
        experts, gate_up=convert(experts.gate_up), down=convert(experts.down)
    )


def _projections(module: Any) -> list[list[Tensor | None]]:
    """The data, scale and bias of the first GEMM and of the second."""
    found = []
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        data, scale = getattr(module, name), getattr(module, f"{name}_scale_inv", None)
        if data.dtype == torch.int8:  # Pairs of FP4 codes.
            data = data.view(torch.uint8)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        found.append(
            [data.mT if module.is_transposed else data, scale if data.itemsize == 1 else None, bias]
        )
    return found


def _experts_of(module: Any) -> Experts:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(
            f"{type(module).__name__} normalises each expert's result, which octomoe cannot."
        )
    layout, activation = recognise(
        module, module._apply_gate if module.has_gate else module.act_fn, gated=module.has_gate
    )
    for parameter in module.parameters(recurse=False) if module.is_transposed else ():
        if parameter.dim() == 3:  # Its shape and values stay, and only its strides change.
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.mT.contiguous().mT

    def weight(data: Any, scale: Tensor | None, bias: Tensor | None) -> Weight:
        if data.dtype == torch.uint8:
            return Weight(data, scale, bias=bias, format="mxfp4")
        return Weight(data, scale, bias=bias, block=None if scale is None else module.block_size)

    gate_up, down = (weight(*projection) for projection in _projections(module))
    return Experts(gate_up, down, layout=layout, activation=activation)


def _describe(module: Any) -> None:
    """Keeps all but the tensors, which offloading and loading replace."""
    module._octomoe_description = _experts_of(module)._packed.description
    module._octomoe_dtype = module.down_proj.dtype
    module._octomoe_device = module.down_proj.device  # Which chose the tuning file.


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    compiling, down = torch.compiler.is_compiling(), module.down_proj
    if getattr(module, "_octomoe_dtype", None) != down.dtype:
        (torch.compiler.disable(_describe) if compiling else _describe)(module)
    elif not compiling and module._octomoe_device != down.device:
        _describe(module)
    tensors = [
        tensor for projection in _projections(module) for tensor in projection if tensor is not None
    ]
    inputs = [hidden_states, top_k_index, top_k_weights]
    out = torch.empty_like(hidden_states, memory_format=torch.contiguous_format)
    run = torch.ops.octomoe.run if compiling else _ops.run
    with torch.no_grad():
        run(
            module._octomoe_description,
            tensors,
            *_ops.NO_ROUTER,
            inputs,
            None,
            1.0,
            0,
            True,
            None,
            None,
            None,
            out,
            None,
        )
    return forbid_backward(out, (*inputs, *tensors))
