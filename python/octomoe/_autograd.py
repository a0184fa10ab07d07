"""Inference only: a backward pass through our results raises, rather than give no gradient."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

_MESSAGE = "octomoe is for inference only, and has no backward pass."


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *_inputs: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(_ctx: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(_MESSAGE)


# torch.compile traces backward in advance, so there the error has to come from an operator.
@torch.library.custom_op("octomoe::no_gradient", mutates_args=())
def _no_gradient(gradient: torch.Tensor, of: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(_MESSAGE)


@torch.library.custom_op("octomoe::no_backward", mutates_args=())
def _no_backward(result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return result.clone()


_no_gradient.register_fake(lambda _, of: torch.empty_like(of))
_no_backward.register_fake(lambda result, _: torch.empty_like(result))
_no_backward.register_autograd(
    lambda ctx, gradient: (None, [_no_gradient(gradient, of) for of in ctx.saved_tensors]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1]),
)


def forbid_backward(result: torch.Tensor, inputs: Iterable[torch.Tensor | None]) -> torch.Tensor:
    """`result`, through which backward raises if any of `inputs` would need a gradient."""
    if torch.is_grad_enabled():
        tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        if tracked and torch.compiler.is_compiling():
            result = _no_backward(result, tracked)
        elif tracked:
            function: Any = _NoBackward
            function.apply(result, *tracked)
    return result
