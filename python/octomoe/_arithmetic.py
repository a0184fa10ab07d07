"""The products and sums that a Layer leaves to PyTorch, and batch-invariant forms of them."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from octomoe import _block


class Arithmetic:
    """The fastest, with which a token's last bits may depend on its batch."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """In the weight's dtype, also under autocast."""
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(
                x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)
            )

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`linear` for a router's FP32 weights."""
        if _block.takes(x, weight):
            return _block.logits(x, weight, bias, invariant=self is not FASTEST)
        return self.linear(x, weight, bias)

    def sum(self, terms: Tensor, dim: int) -> Tensor:
        return terms.sum(dim)

    def sigmoid(self, values: Tensor) -> Tensor:
        return values.sigmoid()


class InvariantArithmetic(Arithmetic):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A BLAS orders its sums by the batch's size, which matters only if they round. So each
        row is cut to so few bits that FP64 holds every sum: 20, for up to 8,192 columns."""
        bits = (53 - (weight.shape[1] - 1).bit_length()) // 2
        product = functional.linear(_fixed(x.to(weight.dtype), bits), _fixed(weight, bits))
        return (product if bias is None else product + bias).to(weight.dtype)

    def sum(self, terms: Tensor, dim: int) -> Tensor:
        return functools.reduce(torch.add, terms.unbind(dim))

    def sigmoid(self, values: Tensor) -> Tensor:
        """On a CPU, `sigmoid` has other code for the elements after its last whole vector."""
        return 1 / (1 + (-values).exp())


def _fixed(rows: Tensor, bits: int) -> Tensor:
    """In FP64, as integers of up to 2 ** bits times one power of two for each row."""
    largest = rows.abs().amax(-1, keepdim=True).double().clamp(min=2.0**-200)
    unit = largest / largest.frexp().mantissa * 2.0**-bits
    return (rows / unit).round() * unit


FASTEST, INVARIANT = Arithmetic(), InvariantArithmetic()
