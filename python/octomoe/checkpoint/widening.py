"""One layout that holds experts of different layouts, with every value unchanged."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from octomoe._packing import unpacked
from octomoe.checkpoint.schemes.grid import USUAL_ZERO
from octomoe.checkpoint.schemes.parts import E8M0
from octomoe.weight import FLOAT_DTYPES, Weight

_INTEGERS = {"int4", "int8", "uint8"}


class Layout(NamedTuple):
    """All that the experts of one stack must share."""

    format: str
    block: tuple[int, int] | None
    offset: tuple[int, int]
    scale_shape: tuple[int, ...] | None
    scale_dtype: torch.dtype | None
    has_zero: bool
    bias_dtype: torch.dtype | None

    def __str__(self) -> str:
        if self.scale_shape is None:
            return self.format
        each = "each row" if math.prod(self.scale_shape) > 1 else "each matrix"
        each = f"blocks of {[*self.block]}" if self.block else each
        return (
            f"{self.format} with {str(self.scale_dtype).removeprefix('torch.')} scales for {each}"
        )


def layout_of(weight: Weight) -> Layout:
    scale, bias = weight.scale, weight.bias
    return Layout(
        str(weight.format),
        weight.block,
        weight.offset,
        None if scale is None else tuple(scale.shape[1:]),
        None if scale is None else scale.dtype,
        weight.zero is not None,
        None if bias is None else bias.dtype,
    )


def share_codes(layouts: set[Layout]) -> bool:
    """Whether such experts can stay quantised. Otherwise they become floats."""
    formats = {layout.format for layout in layouts}
    return len(formats) == 1 or formats <= _INTEGERS


def exact_floats(weight: Weight) -> set[str]:
    """The float formats that hold all its values."""
    values = weight.dequantize()
    narrow = (name for name in ("bf16", "fp16") if values.to(FLOAT_DTYPES[name]).eq(values).all())
    return {"fp32", *narrow}


def common_layout(layouts: set[Layout], rows: int, cols: int, floats: set[str]) -> Layout:
    """The narrowest for all. `floats` are the formats that they may become, if they must."""
    biases = {layout.bias_dtype for layout in layouts} - {None}
    bias = torch.float32 if len(biases) > 1 else next(iter(biases), None)
    formats = {layout.format for layout in layouts}
    format = formats.pop() if len(formats) == 1 else "uint8"
    if not share_codes(layouts):
        format = next(name for name in FLOAT_DTYPES if name in floats)
    if format in FLOAT_DTYPES:
        return Layout(format, None, (0, 0), None, None, False, bias)

    dtypes = {layout.scale_dtype for layout in layouts}
    dtype = torch.uint8 if dtypes <= {*E8M0} else torch.float32
    dtype = dtypes.pop() or dtype if len(dtypes) == 1 else dtype
    # INT4's codes keep their values in UINT8, so they bring their zero point of 8.
    has_zero = any(one.has_zero or (one.format, format) == ("int4", "uint8") for one in layouts)
    (tall, row), (wide, col) = (_common_axis(layouts, axis) for axis in (0, 1))
    if tall <= 1 and not wide:
        return Layout(format, None, (0, 0), (rows if tall else 1,), dtype, has_zero, bias)
    block = (tall or rows, wide or cols)
    shape = (-(-(row + rows) // block[0]), -(-(col + cols) // block[1]))
    return Layout(format, block, (row, col), shape, dtype, has_zero, bias)


def _axis(layout: Layout, axis: int) -> tuple[int, int]:
    """The size of its blocks along an axis, or 0 if they span it, and the offset into the first."""
    if layout.block is not None:
        return layout.block[axis], layout.offset[axis]
    return int(axis == 0 and math.prod(layout.scale_shape or ()) > 1), 0


def _common_axis(layouts: set[Layout], axis: int) -> tuple[int, int]:
    """The largest blocks that straddle no layout's boundaries."""
    cuts = [cut for layout in layouts if (cut := _axis(layout, axis))[0]]
    if not cuts:
        return 0, 0
    size = math.gcd(*(size for size, _ in cuts), *(offset - cuts[0][1] for _, offset in cuts))
    return size, cuts[0][1] % size


def widened(weight: Weight, layout: Layout) -> Weight:
    """One expert in a layout from `common_layout`."""
    own = layout_of(weight)
    if own == layout:
        return weight
    rows = weight.shape[1]
    bias = None
    if layout.bias_dtype is not None:
        bias = (
            weight.data.new_zeros(1, rows, dtype=torch.float32)
            if weight.bias is None
            else weight.bias
        )
        bias = bias.to(layout.bias_dtype)
    if layout.scale_shape is None:
        return Weight(weight.dequantize().to(FLOAT_DTYPES[layout.format]), bias=bias)

    def regridded(grid: Tensor) -> Tensor:
        assert layout.scale_shape is not None
        grid = grid.reshape(1, *(*grid.shape[1:], 1, 1)[:2])
        for axis, count in enumerate((*layout.scale_shape, 1)[:2]):
            (size, offset), (old_size, old_offset) = _axis(layout, axis), _axis(own, axis)
            firsts = (torch.arange(count, device="cpu") * size - offset).clamp(min=0)
            sources = (firsts + old_offset) // old_size if old_size else firsts * 0
            grid = grid.index_select(axis + 1, sources)
        return grid.reshape(1, *layout.scale_shape)

    assert weight.scale is not None
    scale = weight.scale
    if scale.dtype in E8M0:
        exponents = layout.scale_dtype in E8M0
        scale = scale.view((exponents and layout.scale_dtype) or torch.float8_e8m0fnu)
    scale = regridded(scale.to(layout.scale_dtype))
    zero = None if weight.zero is None else regridded(weight.zero)
    if zero is None and layout.has_zero:
        zero = torch.full_like(scale, USUAL_ZERO.get(own.format, 128), dtype=torch.uint8)
    data = weight.data
    if own.format != layout.format:
        data = unpacked(data[0], 4)[None] if own.format == "int4" else data.view(torch.uint8) ^ 0x80
    return Weight(
        data,
        scale,
        block=layout.block,
        zero=zero,
        bias=bias,
        global_scale=weight.global_scale,
        format=layout.format,
        offset=layout.offset,
    )
