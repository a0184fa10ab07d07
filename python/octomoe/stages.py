"""What some models compute round their experts: RMS norms, and projections to a latent space."""

import math
from dataclasses import KW_ONLY, dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from octomoe import _arguments as arguments
from octomoe._nests import node

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
GAIN_ON = ("output", "input")
#: A skipped slot is all zeros, which must not become NaN.
LEAST_EPS = 1e-30
#: The fields of `Norms` that lie between the latent projections.
LATENT_PLACES = ("input", "expert", "sum")


@node
@dataclass(frozen=True, eq=False)
class Norm:
    """`gain * v / sqrt(mean(v ** 2) + eps)` over the last axis, in FP32.

    Attributes:
        gain: `[size]`. That of `Norms.expert` may also be `[experts over all ranks, size]`.
        gain_on: With `"input"`, the gain multiplies `v` before it is normalised.
    """

    gain: Tensor
    _: KW_ONLY
    eps: float = 1e-6
    gain_on: str = "output"

    def __post_init__(self) -> None:
        arguments.tensor("Norm", "gain", self.gain)
        arguments.choice("Norm", "gain_on", self.gain_on, GAIN_ON)
        if not LEAST_EPS <= arguments.number("Norm", "eps", self.eps) < math.inf:
            raise ValueError(
                f"Norm: eps is {self.eps}, but must be finite, and {LEAST_EPS} or more."
            )

    def __call__(self, values: Tensor, ids: Tensor | None = None) -> Tensor:
        """`ids` has each row's expert, for a gain that has a row for each."""
        gain = self.gain if self.gain.dim() == 1 else self.gain[ids]
        values = values.float() * gain if self.gain_on == "input" else values.float()
        values = functional.rms_norm(values, values.shape[-1:], eps=self.eps)
        return values * gain if self.gain_on == "output" else values


@node
@dataclass(frozen=True, eq=False, kw_only=True)
class Norms:
    """A layer's norms, by what each one normalises.

    Attributes:
        router: The router's input.
        input: The routed experts' input, after any projection.
        expert: Each routed expert's result, before its weight.
        sum: The routed experts' weighted sum, before any projection.
        shared: The shared expert's result, before its weight.
        output: The layer's result.
    """

    router: Norm | None = None
    input: Norm | None = None
    expert: Norm | None = None
    sum: Norm | None = None
    shared: Norm | None = None
    output: Norm | None = None

    def __post_init__(self) -> None:
        for place in fields(self):
            if (norm := getattr(self, place.name)) is not None:
                arguments.instance("Norms", place.name, norm, Norm)


@node
@dataclass(frozen=True, eq=False)
class Latent:
    """Two linear layers, between which the routed experts run. Each computes in its own dtype.

    Attributes:
        down: `[latent, hidden]`, from a token to the experts' input.
        up: `[hidden, latent]`, from their weighted sum to the result.
    """

    down: Tensor
    up: Tensor
    _: KW_ONLY
    down_bias: Tensor | None = None
    up_bias: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("down", "up"):
            dtype = arguments.tensor("Latent", name, getattr(self, name)).dtype
            if dtype not in FLOATS:
                raise TypeError(
                    f"Latent: {name} has dtype {dtype}, but must be bfloat16, float16 or float32."
                )
