"""The modules that `patch` puts in place of transformers' own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from octomoe._module import HoldingModule
from octomoe.experts import Experts
from octomoe.hybrid import placement
from octomoe.hybrid.experts import Hybrid
from octomoe.integrations.transformers.gating import recognise
from octomoe.integrations.transformers.registry import Registering
from octomoe.weight import Weight


class Replacement(Registering, HoldingModule):
    """`projections` and `is_transposed` say how the original held its two matrices."""

    experts: Experts | Hybrid

    def __init__(self, experts: Experts, projections: tuple[str, str], is_transposed: bool) -> None:
        super().__init__(experts=experts)
        self.projections, self.was_transposed = projections, is_transposed
        self.format = experts.down.format

    def as_original(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Its unquantised buffers, of which these are the values, under the original's names."""
        experts = self._outlines["experts"].build(tensors)
        experts = placement.join(experts) if isinstance(experts, Hybrid) else experts
        for name, weight in zip(self.projections, (experts.gate_up, experts.down), strict=True):
            assert isinstance(weight, Weight)
            yield name, weight.data.mT if self.was_transposed else weight.data
            if weight.bias is not None:
                yield f"{name}_bias", weight.bias


class ExpertsModule(Replacement):
    """Stands for a module of experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.experts(hidden_states, top_k_index, top_k_weights)


class Llama4Block(Replacement):
    """The original runs every token through every expert."""

    def __init__(self, experts: Experts, block: Any) -> None:
        super().__init__(experts, ("experts.gate_up_proj", "experts.down_proj"), is_transposed=True)
        self.router, self.shared_expert, self.top_k = block.router, block.shared_expert, block.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.experts(x, ids, weights, weight_on="input", add=self.shared_expert(x)), logits


def llama4_gating(own: Any) -> dict[str, Any]:
    def gate(both: Tensor) -> Any:
        gate, up = torch.chunk(both, 2, -1)
        return own.act_fn(gate) * up

    return recognise(own, gate, gated=True)
