"""A stack of expert matrices, described where it lies."""

from dataclasses import KW_ONLY, dataclass

import torch

from octomoe import _arguments as arguments
from octomoe import _native
from octomoe._nests import node

FORMATS = ("bf16", "fp16", "fp32", "fp8", "int8", "uint8", "int4", "mxfp4", "nvfp4")
FLOAT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CODE_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
FOUR_BIT = ("int4", "mxfp4", "nvfp4")
#: The block and the scales' dtype of the formats that fix them.
FIXED_SCALES = {"mxfp4": ((1, 32), torch.uint8), "nvfp4": ((1, 16), torch.float8_e4m3fn)}
_SQUARE = (128, 128)


class _Usual(tuple[int, int]):
    """Stands for the format's own block, which `None` cannot: that is a scale for each row."""


_USUAL = _Usual(_SQUARE)


def usual_block(format: str) -> tuple[int, int]:
    if format in FIXED_SCALES:
        return FIXED_SCALES[format][0]
    return (1, 32) if format == "int4" else _SQUARE


@node
@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """Weights whose values are `(code - zero) * scale`. They are read at each call, never copied.

    Attributes:
        data: `[experts, rows, cols]`, with unit stride along `cols`. The four-bit formats are
            `uint8 [experts, rows, cols / 2]`, with the even column low.
        scale: FP32, BF16, FP16 or E8M0, with any strides. Without `block`, `[experts]` (per
            tensor), `[experts, 2]` (gate and up) or `[experts, rows]` (per channel). With it,
            `[experts, row blocks, column blocks]`. Float formats have none. `"mxfp4"` has E8M0
            for blocks of (1, 32), and `"nvfp4"` has `float8_e4m3fn` for (1, 16).
        block: The rows and columns that share a scale.
        zero: For `"uint8"` and `"int4"`, whose defaults are 128 and 8: `uint8`, one for each scale,
            or for `"int4"` also `[experts, rows / 2, column blocks]`, with the even row low.
        bias: `[experts, rows]`.
        format: One of `FORMATS`. All but the four-bit ones are inferred from `data`.
        offset: Where a tensor-parallel shard starts inside its first scale block.
        blocked_whole: Says that stacked gate and up rows were cut into blocks as one matrix, so
            that a block may hold rows of both. `quantize` sets it.
        global_scale: For `"nvfp4"` alone, which needs it: an FP32 factor on the values, `[experts]`
            or `[experts, 2]` (gate and up, in the order of their rows).
    """

    data: torch.Tensor
    scale: torch.Tensor | None = None
    _: KW_ONLY
    block: tuple[int, int] | None = None
    zero: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    format: str | None = None
    offset: tuple[int, int] = (0, 0)
    blocked_whole: bool = False
    global_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        arguments.flag("Weight", "blocked_whole", self.blocked_whole)
        if self.block is not None:
            object.__setattr__(self, "block", arguments.extent("Weight", "block", self.block))
        object.__setattr__(self, "offset", arguments.extent("Weight", "offset", self.offset))
        object.__setattr__(self, "format", FORMATS[_native.check_weight(self._spec())])
        if self.format in FIXED_SCALES:
            object.__setattr__(self, "block", FIXED_SCALES[self.format][0])

    @property
    def shape(self) -> tuple[int, int, int]:
        """The experts, rows and columns, however they are packed."""
        experts, rows, elements = self.data.shape
        return experts, rows, elements * (2 if self.format in FOUR_BIT else 1)

    def _spec(self) -> arguments.Spec:
        code = (
            None
            if self.format is None
            else arguments.choice("Weight", "format", self.format, FORMATS)
        )
        return (
            self.data,
            self.scale,
            self.block,
            self.zero,
            self.bias,
            code,
            self.offset,
            self.global_scale,
        )

    def dequantize(self) -> torch.Tensor:
        """The FP32 values. An `[experts, 2]` scale is read as the two halves of the rows."""
        values = self.data.new_empty(self.shape, dtype=torch.float32)
        _native.dequantize(self._spec(), values)
        return values

    def __repr__(self) -> str:
        shape = list(self.shape)
        return f"Weight({self.format}, {shape}, block={self.block}, device={self.data.device})"


def check_stacked_halves(gate_up: Weight) -> None:
    """Refuses scales that fit both the halves blocked alone and the whole blocked as one."""
    if gate_up.block is None or gate_up.blocked_whole:
        return
    intermediate, block_rows = gate_up.shape[1] // 2, gate_up.block[0]
    if 2 * (intermediate % block_rows) > block_rows:
        raise arguments.wrong_value(
            "Experts",
            "gate_up.scale",
            f"has {2 * -(-intermediate // block_rows)} row blocks, which "
            f"for an intermediate of {intermediate} and blocks of {block_rows} rows can be read in "
            "two ways. If gate and up were quantised apart, as in most checkpoints, pass them as a "
            "pair (gate, up). If they were quantised as one matrix, pass Weight(..., "
            "blocked_whole=True).",
        )


def quantize(
    tensor: torch.Tensor,
    format: str = "fp8",
    block: tuple[int, int] | None = _USUAL,
    *,
    group_size: int | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_points: bool = False,
    search: bool = True,
) -> Weight:
    """Quantises `tensor` (`[experts, rows, cols]`; BF16, FP16 or FP32) on its own device.

    Args:
        format: A float format is a plain copy in that type, and takes none of the other options.
        block: By default (128, 128), or (1, 32) for `"int4"`. `None` gives a scale for each row.
            `"mxfp4"` and `"nvfp4"` have their own.
        group_size: Stands for `block=(1, group_size)`.
        scale_dtype: FP32 by default, or BF16, FP16 or E8M0. `"mxfp4"` has E8M0, as `uint8`,
            and `"nvfp4"` has `float8_e4m3fn`.
        zero_points: For `"uint8"` and `"int4"`: the codes span each block's own least and
            greatest values, rather than be centred on zero.
        search: Four-bit blocks of one row get the scale and zero point with the least squared
            error. Otherwise a scale is the least that brings its whole block within the codes,
            or for `"nvfp4"` the nearest to that.
    """
    arguments.tensor("quantize", "tensor", tensor)
    arguments.choice("quantize", "format", format, FORMATS)
    arguments.flag("quantize", "zero_points", zero_points)
    arguments.flag("quantize", "search", search)
    if group_size is not None:
        if block is not _USUAL:
            raise ValueError("quantize: block and group_size were given, but only one may be.")
        block = (1, arguments.integer("quantize", "group_size", group_size))
    if scale_dtype is not None:
        arguments.instance("quantize", "scale_dtype", scale_dtype, torch.dtype)
    packed = 2 if format in FOUR_BIT else 1
    if tensor.dim() != 3 or tensor.numel() == 0 or tensor.shape[2] % packed:
        raise ValueError(
            f"quantize: tensor has shape {list(tensor.shape)}, but must be [experts, rows, cols], "
            f"with no size 0{' and an even cols' if packed == 2 else ''}."
        )
    if tensor.dtype not in FLOAT_DTYPES.values():
        raise TypeError(
            f"quantize: tensor has dtype {str(tensor.dtype).removeprefix('torch.')}, but must be "
            "bfloat16, float16 or float32."
        )
    if format in FLOAT_DTYPES:
        if block not in (_SQUARE, None) or scale_dtype or zero_points:
            raise ValueError(
                f"quantize: block, scale_dtype or zero_points was given, but {format} has no scale."
            )
        dtype = FLOAT_DTYPES[format]
        return Weight(tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format))
    block = usual_block(format) if block is _USUAL else block
    if format in FIXED_SCALES:
        block = usual_block(format) if block in (_SQUARE, None) else block
        scale_dtype = scale_dtype or FIXED_SCALES[format][1]

    if block is not None:
        block = arguments.extent("quantize", "block", block)
        if min(block) < 1:
            raise ValueError(f"quantize: block is {block}, but each size must be 1 or more.")
    overall = global_scale_for(tensor) if format == "nvfp4" else None
    return rounded(tensor, format, block, scale_dtype, zero_points, overall, search=search)


def rounded(
    tensor: torch.Tensor,
    format: str,
    block: tuple[int, int] | None,
    scale_dtype: torch.dtype | None,
    zero_points: bool,
    global_scale: torch.Tensor | None,
    *,
    search: bool = True,
) -> Weight:
    """`quantize` with its options settled, so that a matrix's parts can share a global scale."""
    experts, rows, cols = tensor.shape
    grid = [experts, rows]
    if block is not None:
        grid = [experts, -(-rows // block[0]), -(-cols // block[1])]
    elements = cols // (2 if format in FOUR_BIT else 1)
    weight = Weight(
        tensor.new_empty((experts, rows, elements), dtype=CODE_DTYPES.get(format, torch.uint8)),
        tensor.new_empty(grid, dtype=scale_dtype or torch.float32),
        block=block,
        zero=tensor.new_empty(grid, dtype=torch.uint8) if zero_points else None,
        format=format,
        blocked_whole=block is not None,
        global_scale=global_scale,
    )
    _native.quantize(tensor, weight._spec(), search)
    return weight


def global_scale_for(tensor: torch.Tensor) -> torch.Tensor:
    """What maps each expert's largest magnitude to the largest code, 6, and block scale, 448."""
    # A value that is not finite spoils only its own block. One expert at a time is copied.
    finite = (values.nan_to_num(0, 0, 0) for values in tensor.detach())
    largest = torch.stack([values.abs_().amax() for values in finite]).float()
    # A GPU would multiply by a scalar's reciprocal, and so differ from the CPU. The floor keeps
    # the least block scale, 2 ** -9, a normal number.
    return (largest / torch.full_like(largest, 6 * 448)).clamp(min=2.0**-117)
