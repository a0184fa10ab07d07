"""Four-bit floats, two to a byte. The type of their scales tells MXFP4 from NVFP4."""

import torch
from torch import Tensor

from octomoe._nan_codes import refuse_nan_codes
from octomoe._packing import as_bytes
from octomoe.checkpoint.schemes.parts import E8M0, Parts, described
from octomoe.weight import Weight

_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def read(parts: Parts) -> Weight | None:
    scale = parts.scale
    if parts.codes.dtype not in _PAIRS or parts.codes.shape == (parts.rows, parts.cols):
        return None
    if scale is None or scale.dtype not in (*E8M0, torch.float8_e4m3fn):
        return None
    parts.expect(parts.rows, -(-parts.cols // 2))
    data = as_bytes(parts.codes.view(torch.uint8))[None]
    if scale.dtype in E8M0:
        return Weight(data, scale[None], format="mxfp4")
    refuse_nan_codes(scale, "its scale")
    return Weight(data, scale[None], format="nvfp4", global_scale=_global_scale(parts))


def _global_scale(parts: Parts) -> Tensor:
    """The multiplier, as `[1]`, or as `[1, 2]` where gate and up are one matrix with one each."""
    if (stored := _numbers(parts, "weight_scale_2")) is not None:  # ModelOpt's.
        multiplier = stored
    elif (stored := _numbers(parts, "weight_global_scale")) is not None:  # compressed-tensors'.
        multiplier = stored.reciprocal()
    elif (stored := _numbers(parts, "amax")) is not None:  # Inkling's.
        if (denominator := _numbers(parts, "outer_scale_denominator")) is None:
            raise ValueError("it has an amax, but no outer_scale_denominator to divide that by.")
        multiplier = stored / denominator
    else:
        raise ValueError(
            "it has the E4M3 scales of NVFP4, but the checkpoint has no tensor with its global "
            "scale (weight_scale_2 or weight_global_scale)."
        )
    if not (multiplier.isfinite() & (multiplier >= 0)).all():
        raise ValueError(
            f"its global scale multiplies by {multiplier.tolist()}, but that must be finite and "
            "not negative."
        )
    return multiplier if len(multiplier) == 1 else multiplier[None]


def _numbers(parts: Parts, key: str) -> Tensor | None:
    tensor = parts.find(key)
    if tensor is None:
        return None
    if not tensor.is_floating_point() or tensor.numel() not in (1, 2):
        raise ValueError(
            f"its {key} is {described(tensor)}, but must be one float, or one each for gate and up."
        )
    return tensor.float().flatten()
