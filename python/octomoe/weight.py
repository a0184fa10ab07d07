"""A stack of expert matrices, described where it lies."""

from dataclasses import KW_ONLY, dataclass

import torch

from octomoe import _arguments as arguments
from octomoe import _native

FORMATS = ("bf16", "fp16", "fp32", "fp8", "int8", "uint8", "int4", "mxfp4")


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """Weights whose values are `data * scale`. The tensors are read at each call, never copied.

    Attributes:
        data: `[experts, rows, cols]`, `float8_e4m3fn`, with unit stride along `cols`.
        scale: FP32, BF16, FP16 or E8M0, with any strides. Without `block`, `[experts]` (per
            tensor), `[experts, 2]` (gate and up) or `[experts, rows]` (per channel). With it,
            `[experts, row blocks, column blocks]`.
        block: The rows and columns that share a scale.
        zero: Zero points, for integer formats.
        bias: `[experts, rows]`.
        format: Inferred from `data` when not given. Only `"fp8"` is built.
        offset: Where a tensor-parallel shard starts inside its first scale block.
    """

    data: torch.Tensor
    scale: torch.Tensor | None = None
    _: KW_ONLY
    block: tuple[int, int] | None = None
    zero: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    format: str | None = None
    offset: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if self.block is not None:
            object.__setattr__(self, "block", arguments.extent("Weight", "block", self.block))
        object.__setattr__(self, "offset", arguments.extent("Weight", "offset", self.offset))
        object.__setattr__(self, "format", FORMATS[_native.check_weight(self._spec())])

    def _spec(self) -> arguments.Spec:
        code = (
            None
            if self.format is None
            else arguments.choice("Weight", "format", self.format, FORMATS)
        )
        return (self.data, self.scale, self.block, self.zero, self.bias, code, self.offset)

    def dequantize(self) -> torch.Tensor:
        """The FP32 values. An `[experts, 2]` scale is read as the two halves of the rows."""
        values = self.data.new_empty(self.data.shape, dtype=torch.float32)
        _native.dequantize(self._spec(), values)
        return values

    def __repr__(self) -> str:
        shape = list(self.data.shape)
        return f"Weight({self.format}, {shape}, block={self.block}, device={self.data.device})"


def quantize(
    tensor: torch.Tensor, format: str = "fp8", block: tuple[int, int] | None = (128, 128)
) -> Weight:
    """Quantises `tensor` (`[experts, rows, cols]`; BF16, FP16 or FP32) on its own device.

    Each FP32 scale maps the largest magnitude of its block to the largest code. With `block=None`
    there is one for each row.
    """
    arguments.tensor("quantize", "tensor", tensor)
    arguments.choice("quantize", "format", format, FORMATS)
    if format != "fp8":
        raise ValueError(f"quantize: format {format!r} is not built yet; expected 'fp8'.")
    if tensor.dim() != 3 or tensor.numel() == 0:
        raise ValueError(
            f"quantize: tensor has shape {list(tensor.shape)}, but must be [experts, rows, cols], "
            "with no size 0."
        )
    experts, rows, cols = tensor.shape
    scale_shape = [experts, rows]
    if block is not None:
        block = arguments.extent("quantize", "block", block)
        if min(block) < 1:
            raise ValueError(f"quantize: block is {block}, but each size must be 1 or more.")
        scale_shape = [experts, -(-rows // block[0]), -(-cols // block[1])]
    weight = Weight(
        tensor.new_empty(tensor.shape, dtype=torch.float8_e4m3fn),
        tensor.new_empty(scale_shape, dtype=torch.float32),
        block=block,
    )
    _native.quantize(tensor, weight._spec())
    return weight
