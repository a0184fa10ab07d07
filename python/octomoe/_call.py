"""The options that `experts(...)`, `moe` and `reference` share."""

import math
from typing import NamedTuple

import torch

from octomoe import _arguments as arguments

WEIGHT_ON = ("output", "input", "gate_up")
_MAX_SLOTS = 2**31 - 1


class Options(NamedTuple):
    x_scale: torch.Tensor | float | None
    scale: float
    weight_on: str
    combine: bool
    add: torch.Tensor | None
    live_tokens: torch.Tensor | None
    ids_out: torch.Tensor | None = None
    padding: torch.Tensor | None = None

    def spec(self, call: str, x: torch.Tensor) -> arguments.Spec:
        x_scale = self.x_scale
        if isinstance(x_scale, (int, float)):
            x_scale = x.new_full((), x_scale, dtype=torch.float32)
        return (
            x_scale,
            arguments.number(call, "scale", self.scale),
            arguments.choice(call, "weight_on", self.weight_on, WEIGHT_ON),
            arguments.flag(call, "combine", self.combine),
            self.add,
            self.live_tokens,
            self.ids_out,
            None if self.padding is None else _flags(call, self.padding),
        )

    def result(
        self, call: str, x: torch.Tensor, top_k: int, out: torch.Tensor | None
    ) -> torch.Tensor:
        """`out`, or a new tensor in its place."""
        if out is None:
            if x.numel() * top_k > _MAX_SLOTS:  # The library checks too, but after this allocates.
                _check_tokens(call, math.prod(x.shape[:-1]), top_k)
            dtype = torch.bfloat16 if x.dtype == torch.float8_e4m3fn else x.dtype
            return self.new_result(x, top_k, dtype)
        if arguments.tensor(call, "out", out).requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{call}: out requires a gradient, but octomoe is for inference only. "
                "Call it under torch.no_grad()."
            )
        return out

    def new_result(self, x: torch.Tensor, top_k: int, dtype: torch.dtype) -> torch.Tensor:
        if self.combine:  # Three times as quick as new_empty.
            return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
        return x.new_empty((*x.shape[:-1], top_k, *x.shape[-1:]), dtype=dtype)


def _flags(call: str, padding: torch.Tensor) -> torch.Tensor:
    if arguments.tensor(call, "padding", padding).dtype != torch.bool:
        raise TypeError(f"{call}: padding has dtype {padding.dtype}, but must be torch.bool.")
    return padding.view(torch.uint8)


def _check_tokens(call: str, tokens: int, top_k: int) -> None:
    if tokens * top_k > _MAX_SLOTS:
        raise ValueError(
            f"{call}: tokens is {tokens}, but must be from 0 to {_MAX_SLOTS // top_k}."
        )


def top_k_of(call: str, ids: torch.Tensor) -> int:
    return ids.shape[-1] if arguments.tensor(call, "ids", ids).dim() else 1
