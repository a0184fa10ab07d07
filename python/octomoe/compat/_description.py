"""A layer and a router as plain tuples, which unlike the objects can be made while tracing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.activation import Activation
from octomoe.compat._errors import CALL, PACKED
from octomoe.experts import Experts
from octomoe.router import Router
from octomoe.weight import Weight

_STORED_AS = {
    None: (torch.bfloat16, torch.float16, torch.float32),
    "fp8": (torch.float8_e4m3fn,),
    "int8": (torch.int8,),
    "uint8": (torch.uint8,),
    "int4": (torch.uint8,),
    "mxfp4": (torch.uint8,),
    "nvfp4": (torch.uint8,),
}


class Matrices(NamedTuple):
    """The arguments of a Weight. A format of None means unquantised."""

    data: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    bias: Tensor | None = None
    block: Sequence[int] | None = None
    format: str | None = None
    offset: tuple[int, int] = (0, 0)
    global_scale: Tensor | None = None

    def weight(self, name: str) -> Weight:
        _check_storage(f"{name}.data", self.data, self.format)
        try:
            return Weight(**self._asdict())
        except (TypeError, ValueError) as error:
            arguments.rename(error, CALL, lambda field: f"{name}.{field}")
            raise

    def is_blocked_by_halves(self) -> bool:
        """Whether gate and up, which checkpoints quantise apart, meet inside a block."""
        if self.block is None or not isinstance(self.scale, Tensor) or self.scale.dim() != 3:
            return False
        block_rows = arguments.extent(CALL, "gate_up.block", self.block)[0]
        rows = _check_storage("gate_up.data", self.data, self.format).shape[1] // 2
        if block_rows < 1 or (rows % block_rows == 0 and self.offset[0] == 0):
            return False
        return self.scale.shape[1] == 2 * -(-(self.offset[0] + rows) // block_rows)

    def half(self, index: int) -> "Matrices":
        def cut(field: Any) -> Any:
            if isinstance(field, Tensor) and field.dim() > 1:
                return field.tensor_split(2, dim=1)[index]
            return field

        return Matrices(*map(cut, self))


def _check_storage(name: str, value: object, format: str | None) -> Tensor:
    data = arguments.tensor(CALL, name, value)
    if data.dtype not in _STORED_AS[format]:
        raise arguments.refusal(
            TypeError,
            CALL,
            name,
            f"has dtype {data.dtype}, but the other arguments describe "
            f"{format or 'unquantised'} weights, which must be "
            f"{' or '.join(map(str, _STORED_AS[format]))}: {PACKED}.",
        )
    if data.dim() != 3:
        raise arguments.wrong_value(
            CALL,
            name,
            f"has shape {list(data.shape)}, but must be [experts, rows, cols]: {PACKED}.",
        )
    return data


class Gating(NamedTuple):
    """An Activation, and the layout of the rows that feed it."""

    kind: str = "silu"
    layout: str = "gate_up"
    alpha: float | Tensor = 1.0
    beta: float | Tensor = 0.0
    limit: float | Tensor | None = None
    clamp: str = "input"
    gate_cap: float | None = None
    up_cap: float | None = None

    def given(self, **numbers: Any) -> "Gating":
        """With those of the numbers that are not None."""
        known = {name: value for name, value in numbers.items() if value is not None}
        return Gating(**(self._asdict() | known))


class Stack(NamedTuple):
    """The arguments of an Experts."""

    gate_up: Matrices
    down: Matrices
    gating: Gating
    precision: str
    first_expert: int = 0
    num_experts: int | None = None
    expert_map: Tensor | None = None
    batch_invariant: bool = False

    def experts(self) -> Experts:
        options = self._asdict()
        stacked, down = Matrices(*options.pop("gate_up")), Matrices(*options.pop("down"))
        activation = Gating(*options.pop("gating"))._asdict()
        layout = activation.pop("layout")
        first: Weight | tuple[Weight, Weight]
        if layout in ("gate_up", "up_gate") and stacked.is_blocked_by_halves():
            gate = int(layout == "up_gate")
            first = (stacked.half(gate).weight("gate"), stacked.half(1 - gate).weight("up"))
            layout = "gate_up"
        else:
            first = stacked.weight("gate_up")
        return Experts(
            first,
            down.weight("down"),
            layout=layout,
            activation=Activation(**activation),
            **options,
        )


class Rule(NamedTuple):
    """The arguments of a Router."""

    top_k: int
    score: str
    renormalize: bool
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    scale: float = 1.0

    def router(self) -> Router:
        return Router(**self._asdict())
