"""Four-bit floats, two to a byte. The type of their scales tells MXFP4 from NVFP4."""

import torch

from octomoe._packing import as_bytes
from octomoe.checkpoint.rules import NO_NVFP4
from octomoe.checkpoint.schemes.parts import E8M0, Parts
from octomoe.weight import Weight

_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def read(parts: Parts) -> Weight | None:
    if parts.codes.dtype not in _PAIRS or parts.scale is None:
        return None
    if parts.scale.dtype == torch.float8_e4m3fn:
        raise ValueError(f"it has the E4M3 scales of NVFP4, but {NO_NVFP4}.")
    if parts.scale.dtype not in E8M0 or parts.codes.shape == (parts.rows, parts.cols):
        return None
    parts.expect(parts.rows, -(-parts.cols // 2))
    data = as_bytes(parts.codes.view(torch.uint8))
    return Weight(data[None], parts.scale[None], format="mxfp4")
