"""Calling the library from a description, eagerly or inside torch.compile.

To trace, the description crosses one operator: its tensors and numbers in two lists, and its shape
and all else as JSON.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from octomoe import _arguments as arguments
from octomoe import _ops
from octomoe._autograd import forbid_backward
from octomoe.compat._description import Rule, Stack
from octomoe.compat._errors import CALL
from octomoe.experts import moe


def route(rule: Rule, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and the weights."""
    if not torch.compiler.is_compiling():
        return rule.router()(logits)
    ids = logits.new_empty((len(logits), rule.top_k), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    return ids, _trace((None, rule, (logits,), None), weights, ids, None)


def run(
    stack: Stack,
    inputs: tuple[Tensor, ...],
    out: Tensor,
    *,
    rule: Rule | None = None,
    x_scale: Tensor | None = None,
    scale: float = 1.0,
    weight_on: str = "output",
    combine: bool = True,
    workspace: Tensor | None = None,
) -> Tensor:
    """`inputs` is x, ids and weights; or with `rule`, x and logits."""
    if rule is None:
        inputs = (inputs[0], signed(inputs[1]), *inputs[2:])
    call = (stack, rule, inputs, (x_scale, scale, weight_on, combine))
    return (_trace if torch.compiler.is_compiling() else _fill)(call, out, None, workspace)


def signed(ids: Tensor) -> Tensor:
    """vLLM's routers can give uint32 ids. As int32, any that are too large stay out of range."""
    return ids.view(torch.int32) if getattr(ids, "dtype", None) == torch.uint32 else ids


def result_for(x: Tensor, inplace: bool) -> Tensor:
    if arguments.flag(CALL, "inplace", inplace):
        return x
    return torch.empty_like(arguments.tensor(CALL, "x", x), memory_format=torch.contiguous_format)


def _fill(call: Any, out: Tensor, ids_out: Tensor | None, workspace: Tensor | None) -> Tensor:
    """Without a stack it only routes, and `out` receives the weights."""
    stack, rule, inputs, values = call
    if stack is None:
        ids, weights = Rule(*rule).router()(*inputs)
        arguments.tensor(CALL, "ids_out", ids_out).copy_(ids)
        return out.copy_(weights)
    options = dict(zip(("x_scale", "scale", "weight_on", "combine"), values, strict=True))
    options.update(out=out, workspace=workspace)
    experts = Stack(*stack).experts()
    if rule is None:
        return experts(*inputs, **options)
    x, logits = inputs
    return moe(x, logits, Rule(*rule).router(), experts, **options)


def _encode(item: object, tensors: list[Tensor], numbers: list[Number]) -> str:
    if isinstance(item, Tensor):
        tensors.append(item)
        return '"tensor"'
    if isinstance(item, tuple | list):
        return "[" + ",".join([_encode(inner, tensors, numbers) for inner in item]) + "]"
    if isinstance(item, bool):
        return "true" if item else "false"
    if isinstance(item, int | float):  # Perhaps a symbol, which text could not hold.
        numbers.append(item)
        return '"number"'
    return "null" if item is None else f'"{item}"'


def _decode(item: Any, sources: dict[str, Iterator[object]]) -> Any:
    if isinstance(item, list):
        return tuple(_decode(inner, sources) for inner in item)
    return next(sources[item]) if item in sources else item


def _trace(call: Any, out: Tensor, ids_out: Tensor | None, workspace: Tensor | None) -> Tensor:
    tensors: list[Tensor] = []
    numbers: list[Number] = []
    text = _encode(call, tensors, numbers)
    with torch.no_grad():
        torch.ops.octomoe.described(text, tensors, numbers, out, ids_out, workspace)
    return forbid_backward(out, tensors)


@_ops.operator("out", "ids_out", "workspace")
def described(
    text: str,
    tensors: list[Tensor],
    numbers: Sequence[Number],
    out: Tensor,
    ids_out: Tensor | None,
    workspace: Tensor | None,
) -> None:
    call = _decode(json.loads(text), {"tensor": iter(tensors), "number": iter(numbers)})
    _fill(call, out, ids_out, workspace)
