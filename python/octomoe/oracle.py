"""The slow reference that judges every back end."""

from typing import TypeVar

import torch

from octomoe import _arguments as arguments
from octomoe import _native
from octomoe._call import Options, top_k_of
from octomoe._nests import map_tensors
from octomoe.experts import Experts

T = TypeVar("T")


def _on_cpu(spec: T) -> T:
    return map_tensors(spec, lambda tensor: tensor.detach().cpu())


def reference(
    experts: Experts,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    x_scale: torch.Tensor | float | None = None,
    scale: float = 1.0,
    weight_on: str = "output",
    combine: bool = True,
    add: torch.Tensor | None = None,
    live_tokens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """What `experts(...)` computes, slowly, in FP64 on the CPU and with no activation quantised.

    The tensors may be on any device. The result is FP64 and on the CPU, unless it is rounded into
    `out`. `workspace` is not needed; it is taken so that one set of options serves both calls.
    """
    del workspace
    arguments.instance("reference", "experts", experts, Experts)
    x = _on_cpu(arguments.tensor("reference", "x", x))
    options = Options(x_scale, scale, weight_on, combine, add, live_tokens)
    spec = _on_cpu(options.spec("reference", x))
    result = options.new_result(x, top_k_of("reference", ids), torch.float64)
    if out is not None and arguments.tensor("reference", "out", out).shape != result.shape:
        raise ValueError(
            f"reference: out has shape {list(out.shape)}, but must be {list(result.shape)}."
        )
    layer = _native.Experts(_on_cpu(experts._spec))
    _native.reference(layer, (x, _on_cpu(ids), _on_cpu(weights), result), spec)
    return result if out is None else out.copy_(result)
