"""Cutting a Weight, with its scales, and stacking experts."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from octomoe._nests import map_tensors, named_tensors
from octomoe.checkpoint import widening
from octomoe.hybrid.slices import Allocate
from octomoe.weight import FORMATS, Weight


def _blocks(part: slice, size: int, offset: int) -> tuple[slice, int]:
    """The blocks that a part touches, and where it starts in the first."""
    if size == 1:
        return part, 0
    first, within = divmod(offset + part.start, size)
    return slice(first, -(-(offset + part.stop) // size)), within


def cut_rows(weight: Weight, part: slice) -> Weight:
    """A step of 2 takes gate or up out of interleaved rows."""
    grid: slice | list[int] = part
    block, offset, step = weight.block, 0, part.step or 1
    if block is not None and block[0] > 1 and step > 1:
        grid, offset = _blocks(part, block[0], weight.offset[0])
        if block[0] % step or offset >= step:  # The blocks are uneven, so each row gets its own.
            rows = range(weight.shape[1])[part]
            grid, block = [(weight.offset[0] + row) // block[0] for row in rows], (1, block[1])
        else:
            block = (block[0] // step, block[1])
        offset = 0
    elif block is not None:
        grid, offset = _blocks(part, block[0], weight.offset[0])
    elif weight.scale is not None and weight.scale.shape[1] != weight.shape[1]:
        grid = slice(1) if weight.scale.shape[1] == 1 else _half(part, weight.shape[1])
    bias = None if weight.bias is None else weight.bias[:, part]
    global_scale = weight.global_scale
    if global_scale is not None and global_scale.dim() == 2:
        global_scale = global_scale[:, _half(part, weight.shape[1]).start]
    return _cut(
        weight,
        (slice(None), grid),
        data=weight.data[:, part],
        bias=bias,
        global_scale=global_scale,
        block=block,
        offset=(offset, weight.offset[1]),
    )


def _half(part: slice, rows: int) -> slice:
    """Which of two scales, one for gate and one for up, some rows have."""
    first, last = (2 * row // rows for row in (part.start, part.stop - 1))
    if part.step == 2:
        first = last = part.start % 2
    if first != last:
        raise ValueError("A matrix has two scales, which only stacked gate and up rows may have.")
    return slice(first, first + 1)


def cut_cols(weight: Weight, part: slice) -> Weight:
    packed = weight.shape[2] // weight.data.shape[2]
    data = weight.data[..., part.start // packed : part.stop // packed]
    if weight.block is None:
        return dataclasses.replace(weight, data=data)
    grid, offset = _blocks(part, weight.block[1], weight.offset[1])
    return _cut(weight, (..., grid), data=data, offset=(weight.offset[0], offset))


def _cut(weight: Weight, grid: tuple[Any, Any], **changes: Any) -> Weight:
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
    """A stack for each of an expert's weights. It holds the result and one expert at a time.

    Experts that differ are read again, and widened without loss. Each stack has its own format.
    """
    stacks = _filled(read, experts, allocate)
    if stacks is None:
        layouts = _common_layouts(read, experts, names)
        stacks = _filled(
            lambda expert: tuple(map(widening.widened, read(expert), layouts)), experts, allocate
        )
    assert stacks is not None
    return stacks


def _filled(
    read: Callable[[int], tuple[Weight, ...]], experts: Sequence[int], allocate: Allocate
) -> tuple[Weight, ...] | None:
    """None if the experts' layouts differ."""
    stacks: tuple[Weight, ...] = ()
    for index, expert in enumerate(experts):
        weights = read(expert)
        stacks = stacks or map_tensors(
            weights, lambda tensor: allocate((len(experts), *tensor.shape[1:]), tensor.dtype)
        )
        if [*map(widening.layout_of, weights)] != [*map(widening.layout_of, stacks)]:
            return None
        _put(stacks, index, weights)
        del weights
    return stacks


def _put(stacks: tuple[Weight, ...], index: int, weights: tuple[Weight, ...]) -> None:
    pairs = zip(named_tensors(stacks, ""), named_tensors(weights, ""), strict=True)
    for (_, target), (_, source) in pairs:
        target[index] = source[0]


def _common_layouts(
    read: Callable[[int], tuple[Weight, ...]], experts: Sequence[int], names: Sequence[str]
) -> list[widening.Layout]:
    """One for each stack, with a warning for each that had to change."""
    first_with: list[dict[widening.Layout, int]] = [{} for _ in names]
    for expert in experts:
        for seen, layout in zip(first_with, map(widening.layout_of, read(expert)), strict=True):
            seen.setdefault(layout, expert)
    floats = [{"fp32"} if widening.share_codes({*seen}) else {*FORMATS} for seen in first_with]
    for expert in experts:
        if all(len(formats) == 1 for formats in floats):
            break
        for formats, weight in zip(floats, read(expert), strict=True):
            formats &= widening.exact_floats(weight)

    layouts = []
    for name, seen, formats, weight in zip(
        names, first_with, floats, read(experts[0]), strict=True
    ):
        if len(seen) == 1:
            layouts.append(next(iter(seen)))
            continue
        layouts.append(widening.common_layout({*seen}, *weight.shape[1:], formats))
        kinds = {str(layout): expert for layout, expert in reversed(seen.items())}
        if len(kinds) > 1:
            found = ", ".join(f"{kind} in expert {kinds[kind]}" for kind in reversed(kinds))
            warnings.warn(
                f"{name} is {found}. All are widened without loss to {layouts[-1]}, which takes "
                "more memory and may be slower.",
                stacklevel=2,
            )
    return layouts
