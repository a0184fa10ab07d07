"""Cutting a Weight, with its scales, and stacking experts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from octomoe._nests import map_tensors, named_tensors
from octomoe.hybrid.slices import Allocate
from octomoe.weight import Weight


def _blocks(part: slice, size: int, offset: int) -> tuple[slice, int]:
    """The blocks that a part touches, and where it starts in the first."""
    if size == 1:
        return part, 0
    first, within = divmod(offset + part.start, size)
    return slice(first, -(-(offset + part.stop) // size)), within


def cut_rows(weight: Weight, part: slice) -> Weight:
    """A step is for weights whose rows share no block."""
    grid, offset = part, 0
    if weight.block is not None:
        grid, offset = _blocks(part, weight.block[0], weight.offset[0])
    elif weight.scale is not None and weight.scale.shape[1] != weight.shape[1]:
        half = 2 * part.start // weight.shape[1] if weight.scale.shape[1] == 2 else 0
        grid = slice(half, half + 1)
    bias = None if weight.bias is None else weight.bias[:, part]
    return _cut(
        weight,
        (slice(None), grid),
        data=weight.data[:, part],
        bias=bias,
        offset=(offset, weight.offset[1]),
    )


def cut_cols(weight: Weight, part: slice) -> Weight:
    packed = weight.shape[2] // weight.data.shape[2]
    data = weight.data[..., part.start // packed : part.stop // packed]
    if weight.block is None:
        return dataclasses.replace(weight, data=data)
    grid, offset = _blocks(part, weight.block[1], weight.offset[1])
    return _cut(weight, (..., grid), data=data, offset=(weight.offset[0], offset))


def _cut(weight: Weight, grid: tuple[Any, slice], **changes: Any) -> Weight:
    scale, zero = (
        None if tensor is None else tensor[grid] for tensor in (weight.scale, weight.zero)
    )
    return dataclasses.replace(weight, scale=scale, zero=zero, **changes)


def stack(
    read: Callable[[int], tuple[Weight, ...]],
    experts: Sequence[int],
    allocate: Allocate,
    names: Sequence[str],
) -> tuple[Weight, ...]:
    """A stack for each of an expert's weights. It holds the result and one expert at a time."""
    stacks: tuple[Weight, ...] = ()

    def put(index: int, weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        result = stacks or map_tensors(
            weights, lambda tensor: allocate((len(experts), *tensor.shape[1:]), tensor.dtype)
        )
        for name, into, weight in zip(names, result, weights, strict=True):
            if _layout(weight) != _layout(into):
                raise ValueError(
                    f"{name} of expert {experts[index]} is {_layout(weight)}, but must be like "
                    f"expert {experts[0]}'s, {_layout(into)}."
                )
        for (_, target), (_, source) in zip(
            named_tensors(result, ""), named_tensors(weights, ""), strict=True
        ):
            target[index] = source[0]
        return result

    for index, expert in enumerate(experts):
        stacks = put(index, read(expert))
    return stacks


def _layout(weight: Weight) -> dict[str, object]:
    tensors = {
        key[1:]: (tensor.dtype, list(tensor.shape[1:])) for key, tensor in named_tensors(weight, "")
    }
    return {"format": weight.format, "block": weight.block, **tensors}
