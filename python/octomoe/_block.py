"""A Layer's steps that the GPU back end has kernels for, beside the experts' own."""

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe import _native, _ops
from octomoe._autograd import forbid_backward
from octomoe._call import Options
from octomoe.experts import Experts
from octomoe.router import Router

_WEIGHTS = (torch.float32, torch.bfloat16)
_MOST_ROWS = 4096


def takes(x: Tensor, weight: Tensor) -> bool:
    """Whether `logits` does. The batch's size has no say, so that it changes no token's bits."""
    rows, hidden = weight.shape
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and weight.dtype in _WEIGHTS
        and hidden % 8 == 0
        and rows <= _MOST_ROWS
    )


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, *, invariant: bool) -> Tensor:
    """In FP32."""
    result = x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32)
    if torch.compiler.is_compiling():
        with torch.no_grad():
            torch.ops.octomoe.project(x, weight, bias, invariant, result)
    else:
        project(x, weight, bias, invariant, result)
    return forbid_backward(result, (x, weight, bias))


@_ops.operator("out")
def project(x: Tensor, weight: Tensor, bias: Tensor | None, invariant: bool, out: Tensor) -> None:
    rows, out = x.reshape(-1, x.shape[-1]), out.view(-1, len(weight))
    if not _native.try_any_logits((rows, weight, bias, out), invariant):  # It needs aligned rows.
        rows, weight = (
            each.clone(memory_format=torch.contiguous_format) for each in (rows, weight)
        )
        if not _native.try_any_logits((rows, weight, bias, out), invariant):
            raise AssertionError("`takes` has let through what the kernel refuses.")


def with_shared(
    x: Tensor,
    linear: tuple[Tensor, Tensor | None],
    router: Router,
    experts: Experts,
    shared: Experts,
    gate: Tensor | None,
    scale: float,
) -> Tensor:
    """A block of routed experts and a shared one. `linear` is the router's weight and bias."""
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if torch.compiler.is_compiling():
        parts = (*experts._packed, *shared._packed, *router._packed)
        with torch.no_grad():
            torch.ops.octomoe.block(*parts, x, *linear, gate, scale, out)
    else:
        _run(experts._kept, shared._kept, router._spec, x, *linear, gate, scale, out)
    if not torch.is_grad_enabled():
        return out
    return forbid_backward(
        out, (x, *linear, gate, *experts._packed.tensors, *shared._packed.tensors)
    )


@_ops.operator("out")
def block(
    experts: str,
    experts_tensors: list[Tensor],
    shared: str,
    shared_tensors: list[Tensor],
    router: str,
    router_tensors: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    kept = _native.Experts(_ops.unpack(experts, experts_tensors))
    kept_shared = _native.Experts(_ops.unpack(shared, shared_tensors))
    _run(kept, kept_shared, _ops.unpack(router, router_tensors), x, weight, bias, gate, scale, out)


def _run(
    experts: _native.Experts,
    shared: _native.Experts,
    router: arguments.Spec,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    """In three launches if the back end fuses them, and otherwise a step at a time."""
    if x.dim() != 2:
        x, out = x.reshape(-1, x.shape[-1]), out.view(-1, x.shape[-1])
    gate = None if gate is None else gate[None]
    if _native.try_block(
        experts, shared, router, (x, weight, bias, gate, None, None, out), scale, False
    ):
        return

    def linear(rows: Tensor, offsets: Tensor | None) -> Tensor:
        result = x.new_empty((len(x), len(rows)), dtype=torch.float32)
        project(x, rows, offsets, False, result)
        return result

    ids = x.new_zeros((len(x), 1), dtype=torch.int32)
    if gate is None:
        factors = torch.ones_like(ids, dtype=torch.float32)
    else:
        factors = linear(gate, None).sigmoid_()
    options = Options(None, scale, "output", True, None, None)
    _native.run(shared, None, (x, ids, factors, out), options.spec("layer", x), None)
    options = options._replace(scale=1.0, add=out)
    _native.run(experts, router, (x, linear(weight, bias), out), options.spec("layer", x), None)
