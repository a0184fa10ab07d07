"""The modules that `patch` and `from_pretrained` put in place of transformers' own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from octomoe._matrices import matrices_of
from octomoe._module import HoldingModule
from octomoe.experts import Experts
from octomoe.hybrid import placement
from octomoe.hybrid.experts import Hybrid
from octomoe.integrations.transformers.gating import recognise
from octomoe.integrations.transformers.registry import Registering, projection_names


class Replacement(Registering, HoldingModule):
    """The last three arguments say how the original held its two matrices."""

    experts: Experts | Hybrid
    #: Where below this module a checkpoint has the numbered experts.
    stored_under = ""
    is_unlike_original = False  #: It has biases, for which the original had no place.
    is_tied = False  #: Another module has the same experts, and is the one to save and count.

    def __init__(
        self,
        experts: Experts | Hybrid,
        projections: tuple[str, str],
        is_transposed: bool,
        is_interleaved: bool = False,
    ) -> None:
        super().__init__(experts=experts)
        self.projections, self.was_transposed = projections, is_transposed
        self.was_interleaved = is_interleaved
        sides = experts.sides if isinstance(experts, Hybrid) else (experts,)
        weights = [weight for side in sides for weight in matrices_of(side)]
        self.format = weights[-1].format
        self.is_quantized = any(weight.scale is not None for weight in weights)
        self.has_bias = any(weight.bias is not None for weight in weights)
        self.count = sum(side.down.shape[0] for side in sides)
        self.sizes = weights[-1].shape[1:]
        #: The weights and biases, however they are packed.
        self.parameter_count = sum(
            count * rows * (cols + (weight.bias is not None))
            for weight in weights
            for count, rows, cols in [weight.shape]
        )

    def with_experts(self, experts: Experts) -> "Replacement":
        """A new module that is otherwise the same."""
        make: Any = type(self)
        new: Replacement = make(experts, self)
        return new

    def extra_repr(self) -> str:
        hidden, intermediate = self.sizes
        return f"experts={self.count}, {hidden=}, {intermediate=}, format={self.format}"

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        """Scales keep the type that they come in, which a copy would round."""
        state, prefix, *_ = arguments
        for name, own in [*self.named_buffers(recurse=False)]:
            given = state.get(prefix + name)
            if name.endswith("_scale") and given is not None and given.itemsize > own.itemsize > 1:
                self._buffers[name] = own.to(given.dtype)
        super()._load_from_state_dict(*arguments, **options)

    def whole(self, tensors: dict[str, Tensor]) -> Experts:
        """All its experts in their order, if these are its buffers' values."""
        experts: Experts | Hybrid = self._outlines["experts"].build(tensors)
        return placement.join(experts) if isinstance(experts, Hybrid) else experts

    def as_original(self, experts: Experts) -> Iterator[tuple[str, Tensor]]:
        """Unquantised experts' tensors, under the original's names."""

        def joined(halves: list[Any]) -> Any:
            if len(halves) == 1:
                return halves[0]
            return torch.stack(halves, 2 if self.was_interleaved else 1).flatten(1, 2)

        *first, down = matrices_of(experts)
        for name, weights in zip(self.projections, (first, [down]), strict=True):
            data = joined([weight.data for weight in weights])
            yield name, data.mT if self.was_transposed else data
            if weights[0].bias is not None:
                yield f"{name}_bias", joined([weight.bias for weight in weights])


class ExpertsModule(Replacement):
    """Stands for a module of experts."""

    def with_experts(self, experts: Experts) -> Replacement:
        return ExpertsModule(experts, self.projections, self.was_transposed, self.was_interleaved)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.experts(hidden_states, top_k_index, top_k_weights)


class NormedExpertsModule(Replacement):
    """Stands for one that normalises each expert's result."""

    def __init__(self, experts: Experts | Hybrid, own: Any) -> None:
        if isinstance(own, Replacement):
            super().__init__(experts, own.projections, own.was_transposed)
        else:
            super().__init__(experts, projection_names(own), own.is_transposed)
        self.post_expert_norm = own.post_expert_norm
        self._original: Any = getattr(own, "_original", type(own))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ones = torch.ones_like(top_k_weights)
        each = self.experts(hidden_states, top_k_index, ones, combine=False)
        normed: Tensor = self._original._apply_post_expert_norm(
            self, each.flatten(0, -2), top_k_index.flatten()
        )
        return (normed.view_as(each) * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)


class Llama4Block(Replacement):
    """The original runs every token through every expert."""

    stored_under = "experts."
    PROJECTIONS = ("experts.gate_up_proj", "experts.down_proj")

    def __init__(self, experts: Experts | Hybrid, block: Any) -> None:
        super().__init__(experts, self.PROJECTIONS, is_transposed=True)
        self.router, self.shared_expert, self.top_k = block.router, block.shared_expert, block.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.experts(x, ids, weights, weight_on="input", add=self.shared_expert(x)), logits


class JetMoeBlock(Replacement):
    """The original's router returns its tokens sorted by expert."""

    stored_under = "experts."
    PROJECTIONS = ("input_linear.weight", "output_linear.weight")

    def __init__(self, experts: Experts | Hybrid, block: Any) -> None:
        super().__init__(experts, self.PROJECTIONS, is_transposed=False)
        self.router, self.bias = block.router, block.bias

    def forward(self, hidden_states: Tensor) -> Tensor:
        logits = self.router(hidden_states.flatten(0, -2))[-1]
        best, ids = logits.unflatten(0, hidden_states.shape[:-1]).topk(self.router.top_k)
        result: Tensor = self.experts(hidden_states, ids, best.softmax(-1)) + self.bias
        return result


def llama4_gating(own: Any) -> dict[str, Any]:
    def gate(both: Tensor) -> Any:
        gate, up = torch.chunk(both, 2, -1)
        return own.act_fn(gate) * up

    return recognise(own, gate, gated=True)
