"""The state that `save_pretrained` writes for a model with replaced modules."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from octomoe._matrices import matrices_of
from octomoe.checkpoint import compressed
from octomoe.checkpoint.cutting import cut_rows
from octomoe.checkpoint.families import ALIASES
from octomoe.experts import Experts
from octomoe.integrations.transformers import registry
from octomoe.integrations.transformers.modules import Replacement
from octomoe.weight import Weight

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def saved_state(
    model: Any, given: dict[str, Tensor] | None
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """With the `quantization_config` that it needs, if any.

    Unquantised experts get the model's own names, and the others compressed-tensors' layout.
    """
    state = dict(model.state_dict() if given is None else given)
    kind = model.config.get_text_config().model_type.removesuffix("_text")
    schemes: dict[str, dict[str, Any]] = {}
    is_uniform = not any(map(registry.reaches, model.modules()))
    for path, module in model.named_modules():
        if not isinstance(module, Replacement):
            continue
        names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
        tensors = {name: state.pop(key) for name in names if (key := f"{path}.{name}") in state}
        if 0 < len(tensors) < len(names) or any(tensor.is_meta for tensor in tensors.values()):
            raise _refusal(path, "experts that are offloaded or missing from state_dict")
        if not tensors or module.is_tied:
            continue
        experts = module.whole(tensors)
        if not module.is_quantized and not module.is_unlike_original:
            state |= {f"{path}.{name}": tensor for name, tensor in module.as_original(experts)}
            is_uniform = False
            continue
        if getattr(model, "hf_quantizer", None) or not (layer := _LAYER.search(path)):
            raise _refusal(path, f"{module.format} experts that transformers could not load again")
        for part, weight in _parts(experts):
            name = compressed.projection(ALIASES.get(kind, kind), part)
            if any(weight.offset):
                raise _refusal(path, "a block of scales that gate and up share")
            for expert in range(module.count):
                linear = f"{path}.{module.stored_under}{expert}.{name}"
                state |= {f"{linear}.{k}": v for k, v in compressed.tensors(weight, expert)}
            if weight.scale is None:
                is_uniform = False
            else:
                target = rf"re:(.*\.)?layers\.{layer[1]}\.(.*\.)?experts\.\d+\.{name}$"
                schemes[target] = compressed.scheme(weight)
    if not schemes:
        return state, None
    first = next(iter(schemes.values()))
    if is_uniform and all(scheme == first for scheme in schemes.values()):
        schemes = {compressed.EVERY_EXPERT: first}
    return state, compressed.description(schemes, [])


def _refusal(path: str, what: str) -> ValueError:
    return ValueError(
        f"save_pretrained: {path} has {what}, so nothing was written. Load the model with "
        "octomoe's from_pretrained, or keep state_dict() for a model that is patched alike."
    )


def _parts(experts: Experts) -> Iterator[tuple[str, Weight]]:
    *first, down = matrices_of(experts)
    size = down.shape[2]
    if experts.layout == "ungated":
        yield "up", first[0]
    elif len(first) == 2:
        yield from zip(("gate", "up"), first, strict=True)
    elif experts.layout == "interleaved":
        yield "gate", cut_rows(first[0], slice(0, 2 * size, 2))
        yield "up", cut_rows(first[0], slice(1, 2 * size, 2))
    else:
        for half, part in enumerate(experts.layout.split("_")):
            yield part, cut_rows(first[0], slice(half * size, (half + 1) * size))
    yield "down", down
