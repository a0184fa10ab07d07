"""`patch`: all that can be refused is checked first, and only then is the model changed."""

import functools
import re
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from octomoe import _arguments as arguments
from octomoe._matrices import with_matrices
from octomoe._nests import map_tensors
from octomoe._recipe import Recipe, check_format
from octomoe.checkpoint.loading import load
from octomoe.experts import Experts
from octomoe.hybrid import placement, slices
from octomoe.hybrid.experts import Hybrid
from octomoe.integrations.transformers import attachments, registry
from octomoe.integrations.transformers.modules import (
    ExpertsModule,
    Llama4Block,
    Replacement,
    llama4_gating,
)
from octomoe.weight import FLOAT_DTYPES, Weight

Model = TypeVar("Model", bound=nn.Module)

_LLAMA4, _SHUFFLED = "Llama4TextMoe", "Mxfp4GptOssExperts"
_FLOAT_FORMATS = {dtype: format for format, dtype in FLOAT_DTYPES.items()}


def patch(
    model: Model,
    gpu_bytes: int | None = None,
    *,
    counts: Any = None,
    format: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
) -> Model:
    """Has all of a model's experts run on octomoe, and returns it.

    Modules that the registry cannot reach are replaced, and their weights converted once.

    Args:
        gpu_bytes: What the routed experts of all blocks together may take on the GPU. The rest go
            to host memory, and stay there when the model is moved, as by `model.cuda()`.
        counts: `[blocks, experts]`: how often each is used. The most used go on the GPU.
        format: Also quantises 16-bit and FP32 experts. MXFP4 weights that transformers has
            expanded come back exactly.
        group_size: The columns that share a scale: by default 32 in INT4, and in the 8-bit formats
            blocks of 128 x 128.
        zero_points: For `"int4"` and `"uint8"`.
    """
    from transformers.utils.logging import tqdm

    arguments.instance("patch", "model", model, nn.Module)
    recipe = Recipe.of("patch", format, group_size, zero_points)
    placement.check_budget("patch", gpu_bytes, counts)
    # By name, so that each original is freed as it is replaced.
    names = [name for name, module in model.named_modules() if _has_experts(module)]
    if not names:
        raise ValueError(
            f"patch: model is a {type(model).__name__}, which has no experts that octomoe knows."
        )
    is_plain = format is None and gpu_bytes is None
    replaced = [name for name in names if _must_be_replaced(model.get_submodule(name), is_plain)]
    for name in names:
        _check(model, name, name in replaced, recipe, gpu_bytes)
    check_format("patch", format, {_format_of(model.get_submodule(name)) for name in names})
    if gpu_bytes is not None:
        most = max(_count(model.get_submodule(name)) for name in names)
        counts = placement.checked_counts("patch", counts, len(names), most)

    registry.register()
    devices = [attachments.execution_device(_holder(model.get_submodule(n))) for n in names]
    for name in tqdm(names, desc="Quantising experts", disable=recipe is None):
        if name in replaced:
            _replace(model, name, recipe, keeps_offloading=gpu_bytes is None)
        elif registry.reaches(module := model.get_submodule(name)):
            registry.switch_on(module)
    if gpu_bytes is not None:
        _place([model.get_submodule(name) for name in names], devices, gpu_bytes, counts)
    return model


def _has_experts(module: Any) -> bool:
    if type(module).__name__ == _LLAMA4:
        return hasattr(module.experts, "gate_up_proj") or hasattr(module.experts, "base_layer")
    is_ours = isinstance(module, Replacement)
    return is_ours or _is_shuffled(module) or registry.reaches(module)


def _must_be_replaced(module: nn.Module, is_plain: bool) -> bool:
    return not is_plain or not (registry.reaches(module) or isinstance(module, Replacement))


def _holder(module: Any) -> Any:
    return module.experts if type(module).__name__ == _LLAMA4 else module


def _format_of(module: Any) -> str:
    if isinstance(module, Replacement):
        return str(module.format)
    if _is_shuffled(module):
        return "mxfp4"
    dtype = _holder(module).down_proj.dtype
    return _FLOAT_FORMATS.get(dtype, "fp8" if dtype.is_floating_point else "mxfp4")


def _count(module: Any) -> int:
    if isinstance(module, Replacement):
        return module.count
    return len(getattr(_holder(module), "down_proj_bias" if _is_shuffled(module) else "down_proj"))


def _is_shuffled(module: nn.Module) -> bool:
    return type(module).__name__ == _SHUFFLED


def _check(
    model: nn.Module, name: str, is_replaced: bool, recipe: Recipe | None, gpu_bytes: int | None
) -> None:
    module = model.get_submodule(name)
    holder = _holder(module)
    if is_replaced and not name:
        raise ValueError(
            f"patch: model is a {type(model).__name__}, which must be replaced, so pass the module "
            "that has it."
        )
    if is_replaced:
        attachments.refuse_what_would_be_lost(model, name, holder)
    if is_replaced and not _is_shuffled(module) and attachments.is_absent(holder):
        raise ValueError(f"patch: {name} is on the meta device, but must have its weights.")
    if isinstance(module, Replacement):
        if is_replaced and any(o.kind is Hybrid for o in module._outlines.values()):
            argument = "format" if gpu_bytes is None else "gpu_bytes"
            raise ValueError(
                f"patch: {argument} was given, but the model's experts are already placed."
            )
    elif registry.reaches(module):
        registry.gating_of(module)
        registry.refuse_nan_weights(module)
    elif _is_shuffled(module):
        load(model.name_or_path, _layer(name), experts=range(1))  # type: ignore[arg-type]
    else:
        llama4_gating(holder)
    if recipe is not None and _format_of(module) in FLOAT_DTYPES:
        sizes = module.sizes if isinstance(module, Replacement) else holder.down_proj.shape[1:]
        for cols in sizes:
            recipe.apply(Weight(torch.zeros(1, 1, cols, device="cpu")))


def _layer(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])


def _replace(model: Any, name: str, recipe: Recipe | None, *, keeps_offloading: bool) -> None:
    old = model.get_submodule(name)
    new: Replacement
    with attachments.with_weights(holder := _holder(old)):
        experts = _quantized(_experts_of(model, name, old), recipe)
    if isinstance(old, Replacement):
        new = old.with_experts(experts)
    elif hasattr(old, "shared_expert"):
        new = Llama4Block(experts, old)
    elif _is_shuffled(old):
        new = ExpertsModule(experts, ("gate_up_proj", "down_proj"), is_transposed=True)
    else:
        new = ExpertsModule(experts, registry.projection_names(old), old.is_transposed)
    del experts
    attachments.move_hooks(old, new)
    if keeps_offloading:
        attachments.offload_like(holder, new)
    model.set_submodule(name, new)


def _experts_of(model: Any, name: str, module: Any) -> Experts:
    if isinstance(module, Replacement):
        return cast(Experts, module.experts)
    if _is_shuffled(module):  # For transformers' own kernel, so these come from the checkpoint.
        layer = load(model.name_or_path, _layer(name), device=module.down_proj_bias.device)
        return cast(Experts, layer.experts)
    if registry.reaches(module):
        return map_tensors(registry.experts_of(module), Tensor.detach)
    own = module.experts
    gate_up, down = (data.detach().mT.contiguous() for data in (own.gate_up_proj, own.down_proj))
    return Experts(gate_up, down, **llama4_gating(own))


def _quantized(experts: Experts, recipe: Recipe | None) -> Experts:
    if recipe is None:
        return experts
    return with_matrices(experts, recipe.apply_to_experts(experts, recipe.inputs_of([experts])))


def _place(
    blocks: list[Any], devices: list[torch.device | None], gpu_bytes: int, counts: Tensor
) -> None:
    sizes = [(_count(block), slices.expert_bytes(block.experts)) for block in blocks]
    chosen = placement.choose(sizes, gpu_bytes, counts)
    for block, device, resident in zip(blocks, devices, chosen, strict=True):
        block.experts = placement.split(block.experts, resident)
        if device is not None:  # It was offloaded, and so the model will not be moved.
            block._apply(functools.partial(Tensor.to, device=device), recurse=False)
