"""The function between the two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass

import torch

from octomoe import _arguments as arguments
from octomoe._nests import node

KINDS = ("silu", "gelu", "gelu_tanh", "relu2", "situ")
CLAMPS = ("input", "output")


@node
@dataclass(frozen=True, eq=False)
class Activation:
    """Gated, the result is `f(g) * (u + beta)`.

    `alpha`, `beta` and `limit` may also be `[experts]` tensors. `cap(x, c)` is `c * tanh(x / c)`.

    Attributes:
        kind: `f`, one of `"silu"`, `"gelu"`, `"gelu_tanh"`, `"relu2"` and `"situ"`.
        alpha: `"silu"` is `g * sigmoid(alpha * g)`. The other kinds have no use for it.
        beta: Added to `u`, after its clamp.
        limit: Clamps `u` to plus or minus this, and `g` or `f(g)` from above.
        clamp: `"input"` clamps `g`, and `"output"` clamps `f(g)`.
        gate_cap: `"situ"` is `cap(g, gate_cap) * sigmoid(g)`, and needs it. With it, `"relu2"`
            is `max(cap(g, gate_cap), 0) ** 2`.
        up_cap: For `"situ"`: `u` becomes `cap(u, up_cap)`, after its clamp.
    """

    kind: str
    _: KW_ONLY
    alpha: float | torch.Tensor = 1.0
    beta: float | torch.Tensor = 0.0
    limit: float | torch.Tensor | None = None
    clamp: str = "input"
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        self._spec()

    def _spec(self) -> arguments.Spec:
        def per_expert(name: str, value: object) -> float | torch.Tensor:
            return (
                value
                if isinstance(value, torch.Tensor)
                else arguments.number("Activation", name, value)
            )

        def cap(name: str, value: object) -> float | None:
            return None if value is None else arguments.number("Activation", name, value)

        return (
            arguments.choice("Activation", "kind", self.kind, KINDS),
            per_expert("alpha", self.alpha),
            per_expert("beta", self.beta),
            per_expert("limit", math.inf if self.limit is None else self.limit),
            arguments.choice("Activation", "clamp", self.clamp, CLAMPS),
            cap("gate_cap", self.gate_cap),
            cap("up_cap", self.up_cap),
        )
