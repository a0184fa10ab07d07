"""A whole MoE block, as a module."""

import torch
from torch.nn import functional

from octomoe import _arguments as arguments
from octomoe._call import WEIGHT_ON
from octomoe._module import HoldingModule
from octomoe.experts import Experts, moe
from octomoe.router import Router


class Layer(HoldingModule):
    """A router's matrix and rule, the experts, and any shared expert.

    `.to()` changes the device, never a dtype.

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
    experts: Experts
    router_bias: torch.Tensor | None
    shared: Experts | None
    token_experts: torch.Tensor | None

    def __init__(
        self,
        router_weight: torch.Tensor,
        router: Router,
        experts: Experts,
        *,
        router_bias: torch.Tensor | None = None,
        shared: Experts | None = None,
        token_experts: torch.Tensor | None = None,
        weight_on: str = "output",
    ) -> None:
        arguments.instance("Layer", "router", router, Router)
        arguments.choice("Layer", "weight_on", weight_on, WEIGHT_ON)
        hidden = arguments.instance("Layer", "experts", experts, Experts).down.shape[1]
        total, _ = _shaped("router_weight", router_weight, experts, "experts", hidden)
        if router_bias is not None:
            _shaped("router_bias", router_bias, experts, total)
            router_bias = router_bias.float()
        if shared is not None:
            data = arguments.instance("Layer", "shared", shared, Experts).down.data
            _shaped("shared.down", data, experts, 1, hidden, "intermediate")
        if token_experts is not None:
            _shaped("token_experts", token_experts, experts, "vocabulary", router.top_k)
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
        if self.token_experts is None:
            return moe(x, logits, self.router, self.experts, weight_on=self.weight_on, add=add)
        return self.experts(x, *self._route(logits, input_ids), weight_on=self.weight_on, add=add)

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
        held, hidden, intermediate = self.experts.down.shape
        return (
            f"{held} of {len(self.router_weight)} experts, top_k={self.router.top_k}, {hidden=}, "
            f"{intermediate=}, format={self.experts.down.format}, shared={self.shared is not None}"
        )


def _shaped(name: str, value: object, beside: Experts, *sizes: int | str) -> torch.Size:
    """A size that is a name may be anything but 0."""
    tensor, device = arguments.tensor("Layer", name, value), beside.down.data.device
    if tensor.dim() != len(sizes) or not all(
        got == size if isinstance(size, int) else got > 0
        for got, size in zip(tensor.shape, sizes, strict=True)
    ):
        expected = ", ".join(map(str, sizes))
        raise ValueError(f"Layer: {name} has shape {list(tensor.shape)}, but must be [{expected}].")
    if tensor.device != device:
        raise ValueError(f"Layer: {name} is on {tensor.device}, but the experts are on {device}.")
    return tensor.shape
