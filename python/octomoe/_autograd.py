"""Inference only: a backward pass through our results raises, rather than give no gradient."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *_inputs: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(_ctx: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("octomoe is for inference only, and has no backward pass.")


def forbid_backward(result: torch.Tensor, inputs: Iterable[torch.Tensor | None]) -> None:
    """Makes backward through `result` raise, if any of `inputs` would need a gradient."""
    if torch.is_grad_enabled():
        tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        if tracked:
            _NoBackward.apply(result, *tracked)
