"""The calls as PyTorch operators, for torch.compile. Eager calls bypass them, which is quicker.

An operator takes only tensors and scalars, so a layer or a router travels as its tensors and a
string with all else.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe import _native

F = TypeVar("F", bound=Callable[..., None])

_LIBRARY = torch.library.Library("octomoe", "DEF")
_TENSOR = "tensor"


class Packed(NamedTuple):
    description: str
    tensors: list[Tensor]


def pack(spec: arguments.Spec) -> Packed:
    tensors = []

    def set_aside(tensor: Tensor) -> str:
        tensors.append(tensor)
        return _TENSOR

    return Packed(json.dumps(spec, default=set_aside), tensors)


@functools.lru_cache(maxsize=1024)
def _parse(description: str) -> Any:
    return json.loads(description)


def _fill(item: Any, tensors: Iterator[Tensor]) -> Any:
    if type(item) is list:
        return tuple([_fill(inner, tensors) for inner in item])
    return next(tensors) if item == _TENSOR else item


def unpack(description: str, tensors: Sequence[Tensor]) -> Any:
    return _fill(_parse(description), iter(tensors))


def operator(*written: str) -> Callable[[F], F]:
    """Registers a function that only fills the arguments named. It stays callable as it is."""

    def register(function: F) -> F:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=written))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"octomoe::{name}", lambda *_: None, lib=_LIBRARY)
        return function

    return register


@operator("ids_out", "out", "workspace")
def run(
    experts: str,
    experts_tensors: list[Tensor],
    router: str,
    router_tensors: list[Tensor],
    inputs: list[Tensor],
    x_scale: Tensor | None,
    scale: float,
    weight_on: int,
    combine: bool,
    add: Tensor | None,
    live_tokens: Tensor | None,
    ids_out: Tensor | None,
    padding: Tensor | None,
    out: Tensor,
    workspace: Tensor | None,
) -> None:
    """`inputs` is x, ids and weights if `router` is "null", and otherwise x and logits."""
    _native.run(
        _native.Experts(unpack(experts, experts_tensors)),
        unpack(router, router_tensors),
        (*inputs, out),
        (x_scale, scale, weight_on, combine, add, live_tokens, ids_out, padding),
        workspace,
    )


@operator("out", "workspace")
def grouped(
    experts: str,
    experts_tensors: list[Tensor],
    x: Tensor,
    starts: Tensor | None,
    counts: Tensor,
    x_scale: Tensor | None,
    out: Tensor,
    workspace: Tensor | None,
) -> None:
    _native.grouped(
        _native.Experts(unpack(experts, experts_tensors)),
        (x, starts, counts, x_scale, out),
        workspace,
    )


@operator("ids", "weights")
def route(
    router: str, router_tensors: list[Tensor], logits: Tensor, ids: Tensor, weights: Tensor
) -> None:
    _native.route(unpack(router, router_tensors), (logits, ids, weights))


@operator("slots", "starts", "counts")
def sort(ids: Tensor, align: int, slots: Tensor, starts: Tensor, counts: Tensor) -> None:
    _native.sort((ids.contiguous(), slots, starts, counts), len(starts), align)


NO_ROUTER = Packed("null", [])
