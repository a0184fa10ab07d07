"""Choosing each token's experts from its logits."""

from dataclasses import KW_ONLY, dataclass, field

import torch

from octomoe import _arguments as arguments
from octomoe import _native, _ops
from octomoe._autograd import forbid_backward
from octomoe._nests import node

SCORES = ("softmax", "sigmoid", "sqrt_softplus", "none")
GROUP_SCORES = ("top2", "max")


@node
@dataclass(frozen=True, eq=False)
class Router:
    """A routing rule. All of it is computed in FP32.

    Attributes:
        top_k: The experts for each token.
        score: `"softmax"`, `"sigmoid"`, `"sqrt_softplus"` or `"none"`.
        renormalize: Divides the chosen scores by their sum plus 1e-20.
        bias: `[experts]`, added to the scores for the selection only.
        groups: Consecutive experts form this many equal groups.
        top_groups: Only the experts of this many of the best groups can be chosen.
        group_score: Ranks a group by the sum of its best two (`"top2"`) or by its best (`"max"`).
        scale: Multiplies the weights, last.
    """

    top_k: int
    _: KW_ONLY
    score: str = "softmax"
    renormalize: bool = True
    bias: torch.Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    scale: float = 1.0
    _spec: arguments.Spec = field(init=False, repr=False)
    _packed: _ops.Packed = field(init=False, repr=False)

    def __post_init__(self) -> None:
        spec = (
            arguments.integer("Router", "top_k", self.top_k),
            arguments.choice("Router", "score", self.score, SCORES),
            arguments.flag("Router", "renormalize", self.renormalize),
            self.bias,
            arguments.integer("Router", "groups", self.groups),
            arguments.integer("Router", "top_groups", self.top_groups),
            arguments.choice("Router", "group_score", self.group_score, GROUP_SCORES),
            arguments.number("Router", "scale", self.scale),
        )
        _native.check_router(spec)
        vars(self).update(_spec=spec, _packed=_ops.pack(spec))

    def __call__(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Routes `[..., experts]` logits to int32 ids and FP32 weights, both `[..., top_k]`.

        The best expert comes first, and ties go to the lowest index.
        """
        shape = (*arguments.tensor("router", "logits", logits).shape[:-1], self.top_k)
        ids = logits.new_empty(shape, dtype=torch.int32)
        weights = logits.new_empty(shape, dtype=torch.float32)
        if torch.compiler.is_compiling():
            with torch.no_grad():
                torch.ops.octomoe.route(*self._packed, logits, ids, weights)
        else:
            _native.route(self._spec, (logits, ids, weights))
        return ids, forbid_backward(weights, (logits,))
