"""Refusing FP8 weights with a NaN code, which the fast kernels would read as a number."""

import torch
from torch import Tensor

from octomoe._matrices import matrices_of
from octomoe.experts import Experts


def refuse_nan_codes(data: Tensor, name: str) -> None:
    """Raises a ValueError that starts with `name`. On a GPU it waits for the answer.

    It is two reductions over the codes where they lie, however many experts there are.
    """
    if data.dtype != torch.float8_e4m3fn or data.is_meta:
        return
    # 0x7F is the largest int8, and 0xFF the largest uint8.
    signed, unsigned = (data.detach().view(dtype).amax() for dtype in (torch.int8, torch.uint8))
    if int(signed) == 0x7F or int(unsigned) == 0xFF:
        raise ValueError(f"{name} has a NaN among its FP8 codes, but weights must be finite.")


def refuse_nan_experts(experts: Experts, name: str) -> None:
    for weight in matrices_of(experts):
        for codes in (weight.data, weight.scale):  # NVFP4's scales are FP8.
            if codes is not None:
                refuse_nan_codes(codes, name)
