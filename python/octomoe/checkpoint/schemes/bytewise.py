"""A byte for each weight: FP8, MXFP8 and INT8, and INT4 that was left unpacked."""

import torch

from octomoe.checkpoint.schemes.grid import scaled
from octomoe.checkpoint.schemes.parts import Parts, described
from octomoe.weight import Weight

_FORMATS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}


def read(parts: Parts) -> Weight | None:
    format = _FORMATS.get(parts.codes.dtype)
    if format is None:
        return None
    parts.expect(parts.rows, parts.cols)
    if format == "int8" and parts.rule.packing == "fp8":
        raise ValueError("it is int8, but the configuration says that it is FP8.")
    data, scale = parts.codes.contiguous(), parts.scales()
    if scale.dim() == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's blocks keep their axes.
        scale = scale[:, 0, :, 0]
    zero = parts.extra("weight_zero_point", promised=parts.rule.symmetric is False)
    groups = parts.column_groups()
    if zero is not None and parts.rule.symmetric is not False and not zero.float().any():
        zero = None
    if zero is None:
        return scaled(parts, format, data, scale, None, groups)
    if (data.dtype, zero.dtype) != (torch.int8, torch.int8):
        raise ValueError(
            f"it is {described(data)} with zero points of {described(zero)}, but both must be int8."
        )
    # Only the unsigned format has zero points. Flipping the top bit adds 128 to both.
    data, zero = (tensor.view(torch.uint8) ^ 0x80 for tensor in (data, zero))
    return scaled(parts, "uint8", data, scale, zero, groups)
