"""A whole MoE block, as a module."""

from typing import Any

import torch
from torch.nn import functional

from octomoe import _arguments as arguments
from octomoe._call import WEIGHT_ON
from octomoe._module import HoldingModule
from octomoe.experts import Experts, moe
from octomoe.hybrid.experts import Hybrid
from octomoe.router import Router


class Layer(HoldingModule):
    """A router's matrix and rule, the experts, and any shared expert.

    `.to()` changes the device, never a dtype, and leaves a Hybrid's host experts on the host.

    Args:
        router_weight: `[experts over all ranks, hidden]`.
        router_bias: `[experts over all ranks]`, added to the logits.
        shared: One expert, which every token goes through with weight 1.
        token_experts: `[vocabulary, top_k]`. With it, a token's id chooses its experts, and the
            router only weights them.
        weight_on: As in `experts(...)`.
    """

    router_weight: torch.Tensor
    router: Router
    experts: Any  #: An Experts or a Hybrid, as given.
    router_bias: torch.Tensor | None
    shared: Experts | None
    token_experts: torch.Tensor | None

    def __init__(
        self,
        router_weight: torch.Tensor,
        router: Router,
        experts: Experts | Hybrid,
        *,
        router_bias: torch.Tensor | None = None,
        shared: Experts | None = None,
        token_experts: torch.Tensor | None = None,
        weight_on: str = "output",
    ) -> None:
        arguments.instance("Layer", "router", router, Router)
        arguments.choice("Layer", "weight_on", weight_on, WEIGHT_ON)
        hidden = _sides(experts)[0].down.shape[1]
        moving = experts.gpu_experts if isinstance(experts, Hybrid) else experts
        device = arguments.tensor(
            "Layer", "router_weight", router_weight if moving is None else moving.down.data
        ).device
        total, _ = _shaped("router_weight", router_weight, device, "experts", hidden)
        if router_bias is not None:
            _shaped("router_bias", router_bias, device, total)
            router_bias = router_bias.float()
        if shared is not None:
            data = arguments.instance("Layer", "shared", shared, Experts).down.data
            _shaped("shared.down", data, device, 1, hidden, "intermediate")
        if token_experts is not None:
            _shaped("token_experts", token_experts, device, "vocabulary", router.top_k)
            if router.bias is not None or router.groups != 1:
                raise ValueError("Layer: router has a bias or groups, but token_experts chooses.")
        super().__init__(
            router_weight=router_weight.float(),
            router=router,
            experts=experts,
            router_bias=router_bias,
            shared=shared,
            token_experts=token_experts,
        )
        self.weight_on = weight_on

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is `[..., hidden]`. Only a layer with `token_experts` needs `input_ids`, `[...]`."""
        logits, add = self._logits(x), None
        if self.shared is not None:
            slots = (*x.shape[:-1], 1)
            add = self.shared(x, x.new_zeros(slots, dtype=torch.int32), x.new_ones(slots))
        if self.token_experts is None and isinstance(self.experts, Experts):
            return moe(x, logits, self.router, self.experts, weight_on=self.weight_on, add=add)
        experts: Experts | Hybrid = self.experts
        return experts(x, *self._route(logits, input_ids), weight_on=self.weight_on, add=add)

    def route(
        self, x: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and weights that `forward` uses."""
        return self._route(self._logits(x), input_ids)

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.router_weight.shape[1]
        if arguments.tensor("layer", "x", x).shape[-1:] != (hidden,):
            raise ValueError(f"layer: x has shape {list(x.shape)}, but must be [..., {hidden}].")
        if x.device != self.router_weight.device:
            raise ValueError(
                f"layer: x is on {x.device}, but the layer is on {self.router_weight.device}."
            )
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(x.float(), self.router_weight, self.router_bias)

    def _route(
        self, logits: torch.Tensor, input_ids: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.token_experts is None:
            return self.router(logits)
        tokens = arguments.tensor("layer", "input_ids", input_ids)
        if tokens.shape != logits.shape[:-1] or tokens.is_floating_point():
            raise ValueError(
                f"layer: input_ids is {tokens.dtype} {list(tokens.shape)}, but must be integers "
                f"of shape {list(logits.shape[:-1])}."
            )
        ids = self.token_experts[tokens.long().clamp(0, len(self.token_experts) - 1)].long()
        order, weights = self.router(logits.gather(-1, ids.clamp(0, logits.shape[-1] - 1)))
        return ids.gather(-1, order.long()).int(), weights

    def extra_repr(self) -> str:
        sides = _sides(self.experts)
        _, hidden, intermediate = sides[0].down.shape
        held = " + ".join(str(len(side.down.data)) for side in sides)
        return (
            f"{held} of {len(self.router_weight)} experts, top_k={self.router.top_k}, {hidden=}, "
            f"{intermediate=}, format={sides[0].down.format}, shared={self.shared is not None}"
        )


def _sides(experts: object) -> tuple[Experts, ...]:
    if isinstance(experts, Hybrid):
        return experts.sides
    return (arguments.instance("Layer", "experts", experts, Experts),)


def _shaped(name: str, value: object, device: torch.device, *sizes: int | str) -> torch.Size:
    """A size that is a name may be anything but 0."""
    tensor = arguments.tensor("Layer", name, value)
    if tensor.dim() != len(sizes) or not all(
        got == size if isinstance(size, int) else got > 0
        for got, size in zip(tensor.shape, sizes, strict=True)
    ):
        expected = ", ".join(map(str, sizes))
        raise ValueError(f"Layer: {name} has shape {list(tensor.shape)}, but must be [{expected}].")
    if tensor.device != device:
        raise ValueError(f"Layer: {name} is on {tensor.device}, but the experts are on {device}.")
    return tensor.shape
