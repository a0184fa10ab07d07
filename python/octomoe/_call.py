"""The options that `experts(...)`, `moe` and `reference` share."""

import math
from typing import Any, NamedTuple

import torch

from octomoe import _arguments as arguments

#: x, ids and weights.
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

WEIGHT_ON = ("output", "input", "gate_up")
FP8 = torch.float8_e4m3fn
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
        """Every eager call pays for this, so the usual values skip their checks."""
        x_scale, scale, weight_on, combine, add, live_tokens, ids_out, padding = self
        if x_scale is not None and isinstance(x_scale, (int, float)):
            x_scale = x.new_full((), x_scale, dtype=torch.float32)
        return (
            x_scale,
            scale if isinstance(scale, float) else arguments.number(call, "scale", scale),
            arguments.choice(call, "weight_on", weight_on, WEIGHT_ON),
            True if combine is True else arguments.flag(call, "combine", combine),
            add,
            live_tokens,
            ids_out,
            None if padding is None else _flags(call, padding),
        )

    def result(
        self, call: str, x: torch.Tensor, top_k: int, out: torch.Tensor | None
    ) -> torch.Tensor:
        """`out`, or a new tensor in its place."""
        if out is None:
            if x.numel() * top_k > _MAX_SLOTS:  # The library checks too, but after this allocates.
                _check_tokens(call, math.prod(x.shape[:-1]), top_k)
            if x.dtype == FP8:
                return self.new_result(x, top_k, torch.bfloat16)
            if self.combine and x.is_contiguous():  # Quicker for having no options to parse.
                return torch.empty_like(x)
            return self.new_result(x, top_k, x.dtype)
        if arguments.tensor(call, "out", out).requires_grad and torch.is_grad_enabled():
            raise arguments.wrong_value(
                call,
                "out",
                "requires a gradient, but octomoe is for inference only. "
                "Call it under torch.no_grad().",
            )
        return out

    def new_result(self, x: torch.Tensor, top_k: int, dtype: torch.dtype) -> torch.Tensor:
        if self.combine:  # Three times as quick as new_empty.
            return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
        return x.new_empty((*x.shape[:-1], top_k, *x.shape[-1:]), dtype=dtype)


#: The fields of Options. A plain tuple takes a tenth of the time to make.
Given = tuple[Any, ...]


def usual_spec(options: Given) -> arguments.Spec | None:
    """`Options.spec` at once, if the options need no conversion and combine the slots."""
    x_scale, scale, weight_on, combine, add, live_tokens, ids_out, padding = options
    if (
        x_scale is None
        and padding is None
        and combine is True
        and type(scale) is float
        and type(weight_on) is str
        and weight_on == WEIGHT_ON[0]
    ):
        return (None, scale, 0, True, add, live_tokens, ids_out, None)
    return None


def _flags(call: str, padding: torch.Tensor) -> torch.Tensor:
    if arguments.tensor(call, "padding", padding).dtype != torch.bool:
        raise arguments.refusal(
            TypeError, call, "padding", f"has dtype {padding.dtype}, but must be torch.bool."
        )
    return padding.view(torch.uint8)


def _check_tokens(call: str, tokens: int, top_k: int) -> None:
    if tokens * top_k > _MAX_SLOTS:
        raise arguments.wrong_value(
            call, "tokens", f"is {tokens}, but must be from 0 to {_MAX_SLOTS // top_k}."
        )


def top_k_of(call: str, ids: torch.Tensor) -> int:
    shape = arguments.tensor(call, "ids", ids).shape
    return shape[-1] if shape else 1
