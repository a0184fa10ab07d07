"""A check for FP8's two NaN codes among weights, which the fastest kernels read as ±480."""

import torch

from octomoe.weight import Weight

#: The codes looked at in one step, which bounds the temporary memory.
_STEP_BYTES = 1 << 24


def refuse_nan_codes(weight: Weight, name: str) -> None:
    """Raises a ValueError that starts with `name`. On a GPU it waits for the answer."""
    if weight.format != "fp8" or weight.data.is_meta:
        return
    rows = max(1, _STEP_BYTES // weight.shape[2])
    # 0x7F is the largest int8, and 0xFF the largest uint8.
    found = [
        (part.view(torch.int8).amax() == 0x7F) | (part.view(torch.uint8).amax() == 0xFF)
        for matrix in weight.data.detach()
        for part in matrix.split(rows)
    ]
    if torch.stack(found).any():
        raise ValueError(f"{name} has a NaN among its FP8 codes, but weights must be finite.")
