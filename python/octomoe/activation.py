"""The function between the two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass

import torch

from octomoe import _arguments as arguments

KINDS = ("silu", "gelu", "gelu_tanh", "relu2")
CLAMPS = ("input", "output")


@dataclass(frozen=True, eq=False)
class Activation:
    """Gated, the result is `f(g) * (u + beta)`. Each number may also be an `[experts]` tensor.

    Attributes:
        kind: `f`, one of `"silu"`, `"gelu"`, `"gelu_tanh"` and `"relu2"`.
        alpha: `"silu"` is `g * sigmoid(alpha * g)`. The other kinds have no use for it.
        beta: Added to `u`, after its clamp.
        limit: Clamps `u` to plus or minus this, and `g` or `f(g)` from above.
        clamp: `"input"` clamps `g`, and `"output"` clamps `f(g)`.
    """

    kind: str
    _: KW_ONLY
    alpha: float | torch.Tensor = 1.0
    beta: float | torch.Tensor = 0.0
    limit: float | torch.Tensor | None = None
    clamp: str = "input"

    def __post_init__(self) -> None:
        self._spec()

    def _spec(self) -> arguments.Spec:
        def per_expert(name: str, value: object) -> float | torch.Tensor:
            return (
                value
                if isinstance(value, torch.Tensor)
                else arguments.number("Activation", name, value)
            )

        return (
            arguments.choice("Activation", "kind", self.kind, KINDS),
            per_expert("alpha", self.alpha),
            per_expert("beta", self.beta),
            per_expert("limit", math.inf if self.limit is None else self.limit),
            arguments.choice("Activation", "clamp", self.clamp, CLAMPS),
        )
