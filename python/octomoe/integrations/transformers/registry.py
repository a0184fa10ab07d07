"""Running the modules of transformers' experts registry, on weights that stay their own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octomoe import _ops
from octomoe._autograd import forbid_backward
from octomoe._call import Options
from octomoe._nan_codes import refuse_nan_codes
from octomoe.experts import Experts
from octomoe.integrations.transformers.gating import recognise
from octomoe.weight import Weight

NAME = "octomoe"

_OPTIONS = Options(None, 1.0, "output", True, None, None).spec("experts", torch.empty(0))


def register() -> None:
    """Makes `experts_implementation="octomoe"` work. The weights stay the modules' own."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from octomoe.integrations.transformers import guards

    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, _forward)
    guards.install()


class Registering:
    """What is pickled with a patched model, so that another process can run and save it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()
        getattr(super(), "__setstate__", vars(self).update)(state)


@dataclasses.dataclass
class _Described(Registering):
    """All but the tensors, which offloading and loading replace."""

    description: str
    dtype: torch.dtype
    device: torch.device | None  #: Which chose the tuning file. None until the weights were seen.


def reaches(module: Any) -> bool:
    return hasattr(module, "is_transposed")


def switch_on(module: Any) -> None:
    if module.down_proj.is_meta:
        module._octomoe = _Described("", module.down_proj.dtype, None)
    else:
        _describe(module)
    module.config._experts_implementation_internal = NAME


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def gating_of(module: Any) -> dict[str, Any]:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(
            f"{type(module).__name__} normalises each expert's result, which only om.load runs."
        )
    return recognise(
        module, module._apply_gate if module.has_gate else module.act_fn, gated=module.has_gate
    )


def experts_of(module: Any) -> Experts:
    def weight(data: Any, scale: Tensor | None, bias: Tensor | None) -> Weight:
        if data.dtype == torch.uint8:
            return Weight(data, scale, bias=bias, format="mxfp4")
        block = None if scale is None else module.block_size
        return Weight(data, scale, bias=bias, block=block, blocked_whole=True)

    gating = gating_of(module)
    _lay_out_by_rows(module)
    gate_up, down = (weight(*projection) for projection in _projections(module))
    return Experts(gate_up, down, **gating)


def refuse_nan_weights(module: Any) -> None:
    for name in projection_names(module):
        refuse_nan_codes(getattr(module, name), f"{type(module).__name__}.{name}")


def _lay_out_by_rows(module: Any) -> None:
    """The parameters' shapes and values stay, and only their strides change."""
    for parameter in module.parameters(recurse=False) if module.is_transposed else ():
        if parameter.dim() == 3 and not parameter.mT.is_contiguous():
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.mT.contiguous().mT


def _projections(module: Any) -> list[list[Tensor | None]]:
    """The data, scale and bias of the first GEMM and of the second."""
    found = []
    for name in projection_names(module):
        data, scale = getattr(module, name), getattr(module, f"{name}_scale_inv", None)
        if data.dtype == torch.int8:  # Pairs of FP4 codes.
            data = data.view(torch.uint8)
        if module.is_transposed:  # This copies only what is computed for one call, as by LoRA.
            data = data.mT.contiguous()
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        found.append([data, scale if data.itemsize == 1 else None, bias])
    return found


def _describe(module: Any) -> None:
    refuse_nan_weights(module)
    down = module.down_proj
    module._octomoe = _Described(experts_of(module)._packed.description, down.dtype, down.device)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    compiling, down = torch.compiler.is_compiling(), module.down_proj
    known = getattr(module, "_octomoe", None)
    if known is None or known.device is None or known.dtype != down.dtype:
        (torch.compiler.disable(_describe) if compiling else _describe)(module)
    elif not compiling and known.device != down.device:
        _describe(module)
    elif not compiling:
        _lay_out_by_rows(module)
    tensors = [
        tensor for projection in _projections(module) for tensor in projection if tensor is not None
    ]
    inputs = [hidden_states, top_k_index, top_k_weights]
    out = torch.empty_like(hidden_states, memory_format=torch.contiguous_format)
    run: Callable[..., None] = torch.ops.octomoe.run if compiling else _ops.run
    with torch.no_grad():
        run(module._octomoe.description, tensors, *_ops.NO_ROUTER, inputs, *_OPTIONS, out, None)
    return forbid_backward(out, (*inputs, *tensors))
