"""Recognising a module's activation, which is arbitrary Python, by what it computes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from octomoe.activation import CLAMPS, KINDS, Activation
from octomoe.experts import Experts
from octomoe.oracle import reference

_FEATURES = 4


def _candidates(module: torch.nn.Module) -> Iterator[Activation]:
    def numbers(*names: str) -> list[float]:
        values = (getattr(module, name, None) for name in names)
        return [value for value in values if isinstance(value, int | float) and value > 0]

    limits = [None, *numbers("limit", "swiglu_limit")]
    uncapped = [kind for kind in KINDS if kind != "situ"]
    for kind, limit, clamp in itertools.product(uncapped, limits, CLAMPS):
        yield Activation(kind, limit=limit, clamp=clamp)
    for alpha, limit in itertools.product(numbers("alpha", "swiglu_alpha"), limits):
        yield Activation("silu", alpha=alpha, beta=1, limit=limit)


def recognise(
    module: torch.nn.Module,
    function: Callable[[torch.Tensor], torch.Tensor],
    *,
    gated: bool,
    likely: Activation | None = None,
) -> dict[str, Any]:
    """The layout and activation that give `function`'s results, from small inputs to huge ones."""
    width = _FEATURES * (2 if gated else 1)
    with torch.device("cpu"), torch.no_grad():
        waves = torch.arange(128 * width).square().double().sin().float().view(-1, width)
        x = waves * torch.logspace(-1, 4, len(waves))[:, None]
        gate_up, down = torch.eye(width)[None], torch.eye(width, _FEATURES)[None]
        routing = torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1)
        try:
            expected = function(x.double())
        except RuntimeError:  # Its own parameters have the real width.
            expected = torch.empty(0)
        layouts = ("gate_up", "interleaved", "up_gate") if gated else ("ungated",)
        candidates = [*([likely] if likely else []), *_candidates(module)]
        for activation, layout in itertools.product(candidates, layouts):
            experts = Experts(gate_up, down, layout=layout, activation=activation)
            result = reference(experts, x, *routing)[:, :_FEATURES]
            if result.shape == expected.shape and result.allclose(expected.double(), 1e-5, 1e-5):
                return {"layout": layout, "activation": activation}
    raise ValueError(
        f"{type(module).__name__} has an activation that octomoe lacks. Use another "
        "experts_implementation."
    )
