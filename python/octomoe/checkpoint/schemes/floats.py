"""Unquantised weights: BF16, FP16 or FP32."""

import torch

from octomoe.checkpoint.schemes.parts import Parts
from octomoe.weight import Weight

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def read(parts: Parts) -> Weight | None:
    if parts.codes.dtype not in FLOATS:
        return None
    parts.expect(parts.rows, parts.cols)
    return Weight(parts.codes.contiguous()[None])
