"""The options that `experts(...)`, `moe` and `reference` share."""

from typing import NamedTuple

import torch

from octomoe import _arguments as arguments

WEIGHT_ON = ("output", "input", "gate_up")


class Options(NamedTuple):
    x_scale: torch.Tensor | float | None
    scale: float
    weight_on: str
    combine: bool
    add: torch.Tensor | None
    live_tokens: torch.Tensor | None
    ids_out: torch.Tensor | None = None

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
        )

    def new_result(self, x: torch.Tensor, top_k: int, dtype: torch.dtype) -> torch.Tensor:
        if self.combine:  # Three times as quick as new_empty.
            return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
        return x.new_empty((*x.shape[:-1], top_k, *x.shape[-1:]), dtype=dtype)


def top_k_of(call: str, ids: torch.Tensor) -> int:
    return ids.shape[-1] if arguments.tensor(call, "ids", ids).dim() else 1
