"""A whole MoE block, as a module."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe import _block
from octomoe._arithmetic import FASTEST, INVARIANT, Arithmetic
from octomoe._call import WEIGHT_ON
from octomoe._module import HoldingModule
from octomoe.experts import Experts, moe
from octomoe.hybrid.experts import Hybrid
from octomoe.router import Router
from octomoe.stages import FLOATS, LATENT_PLACES, Latent, Norms

#: Takes experts, then what they are called with.
Run = Callable[..., Tensor]

_NO_NORMS = Norms()


def _call(experts: Run, *inputs: Tensor, **options: object) -> Tensor:
    """PyTorch 2.11 cannot trace `operator.call`."""
    return experts(*inputs, **options)


class Layer(HoldingModule):
    """A router's matrix and rule, the experts, and any shared expert.

    `.to()` changes the device, never a dtype, and leaves a Hybrid's host experts on the host.
    If `experts` and any `shared` are `batch_invariant`, so is the whole layer.

    Args:
        router_weight: `[experts over all ranks, hidden]`, and a row for each zero expert.
        router_bias: One for each of those rows, added to the logits.
        shared: One expert, which every token goes through.
        token_experts: `[vocabulary, top_k]`. With it, a token's id chooses its experts, and the
            router only weights them.
        weight_on: As in `experts(...)`.
        selector: A second rule. With it, that one chooses the experts, and the router only
            weights them.
        logit_cap: The logits become `logit_cap * tanh(logits / logit_cap)`.
        expert_scale: One for each row of `router_weight`. It multiplies that expert's weights.
        zero_experts: The last rows of `router_weight` are for this many experts that return their
            input. Of a layer's parts, only one may have them.
        shared_gate: `[hidden]`. The shared expert's weight is `sigmoid(x @ shared_gate)`, not 1.
        shared_scale: Multiplies that weight.
        latent: Projects the routed experts' input and their sum.
        norms: RMS norms, at any of six places.
        output_bias: `[hidden]`, added to the result before `norms.output`.
    """

    router_weight: Tensor
    router: Router
    experts: Any  #: An Experts or a Hybrid, as given.
    router_bias: Tensor | None
    shared: Experts | None
    token_experts: Tensor | None
    selector: Router | None
    expert_scale: Tensor | None
    shared_gate: Tensor | None
    latent: Latent | None
    norms: Norms | None
    output_bias: Tensor | None

    def __init__(
        self,
        router_weight: Tensor,
        router: Router,
        experts: Experts | Hybrid,
        *,
        router_bias: Tensor | None = None,
        shared: Experts | None = None,
        token_experts: Tensor | None = None,
        weight_on: str = "output",
        selector: Router | None = None,
        logit_cap: float | None = None,
        expert_scale: Tensor | None = None,
        zero_experts: int = 0,
        shared_gate: Tensor | None = None,
        shared_scale: float = 1.0,
        latent: Latent | None = None,
        norms: Norms | None = None,
        output_bias: Tensor | None = None,
    ) -> None:
        arguments.instance("Layer", "router", router, Router)
        arguments.choice("Layer", "weight_on", weight_on, WEIGHT_ON)
        hidden = width = _sides(experts)[0].down.shape[1]
        moving = experts.gpu_experts if isinstance(experts, Hybrid) else experts
        device = arguments.tensor(
            "Layer", "router_weight", router_weight if moving is None else moving.down.data
        ).device

        def floats(name: str, value: Tensor | None, size: int) -> Tensor | None:
            return None if value is None else _shaped(name, value, device, size).float()

        if latent is not None:
            arguments.instance("Layer", "latent", latent, Latent)
            hidden = _shaped("latent.down", latent.down, device, width, "hidden").shape[1]
            _shaped("latent.up", latent.up, device, hidden, width)
            floats("latent.down_bias", latent.down_bias, width)
            floats("latent.up_bias", latent.up_bias, hidden)
        total = len(_shaped("router_weight", router_weight, device, "experts", hidden))
        if shared is not None:
            data = arguments.instance("Layer", "shared", shared, Experts).down.data
            _shaped("shared.down", data, device, 1, hidden, "intermediate")
        if token_experts is not None:
            _shaped("token_experts", token_experts, device, "vocabulary", router.top_k)
        if norms is not None:
            _check_norms(norms, device, total, hidden, width)
        super().__init__(
            router_weight=router_weight.float(),
            router=router,
            experts=experts,
            router_bias=floats("router_bias", router_bias, total),
            shared=shared,
            token_experts=token_experts,
            selector=selector,
            expert_scale=floats("expert_scale", expert_scale, total),
            shared_gate=floats("shared_gate", shared_gate, hidden),
            latent=latent,
            norms=norms,
            output_bias=floats("output_bias", output_bias, hidden),
        )
        self.weight_on, self.logit_cap = weight_on, logit_cap
        self.zero_experts = arguments.integer("Layer", "zero_experts", zero_experts)
        self.shared_scale = arguments.number("Layer", "shared_scale", shared_scale)
        self._check_options()

    def _check_options(self) -> None:
        router, selector, cap = self.router, self.selector, self.logit_cap
        norms = self.norms or _NO_NORMS
        if selector is not None:
            if arguments.instance("Layer", "selector", selector, Router).top_k != router.top_k:
                raise ValueError(
                    f"Layer: selector has top_k={selector.top_k}, but must have the router's, "
                    f"{router.top_k}."
                )
            if self.token_experts is not None:
                raise ValueError("Layer: selector was given, but token_experts chooses.")
        for name in ("token_experts", "selector"):
            if getattr(self, name) is not None and (router.bias is not None or router.groups != 1):
                raise ValueError(f"Layer: router has a bias or groups, but {name} chooses.")
        if cap is not None and not 0 < arguments.number("Layer", "logit_cap", cap) < math.inf:
            raise ValueError(f"Layer: logit_cap is {cap}, but must be positive and finite.")
        held = sum(len(side.down.data) for side in _sides(self.experts))
        most = max(0, len(self.router_weight) - held)
        if not 0 <= self.zero_experts <= most:
            raise ValueError(
                f"Layer: zero_experts is {self.zero_experts}, but must be from 0 to {most}, the "
                "rows of router_weight beyond the experts."
            )
        if not math.isfinite(self.shared_scale):
            raise ValueError(f"Layer: shared_scale is {self.shared_scale}, but must be finite.")
        if self.shared is None and (self.shared_gate is not None or norms.shared is not None):
            raise ValueError("Layer: shared_gate or norms.shared was given, but it needs shared.")
        if norms.expert is not None and self.weight_on != "output":
            raise ValueError(
                f"Layer: weight_on is {self.weight_on!r}, but must be 'output' with norms.expert."
            )

    def forward(self, x: Tensor, input_ids: Tensor | None = None) -> Tensor:
        """`x` is `[..., hidden]`. Only a layer with `token_experts` needs `input_ids`, `[...]`."""
        experts, shared = self.experts, self.shared
        if not isinstance(experts, Experts) or not self._routes_plainly() or self._has_stages():
            return self._result(x, *self.route(x, input_ids), _call)
        if (
            shared is not None
            and self._is_plain_block()
            and _block.takes(self._checked(x), self.router_weight)
        ):
            linear, gate = (self.router_weight, self.router_bias), self.shared_gate
            return _block.with_shared(
                x, linear, self.router, experts, shared, gate, self.shared_scale
            )
        logits, add = self._logits(x), self._shared(x, _call)
        return moe(x, logits, self.router, experts, weight_on=self.weight_on, add=add)

    def route(self, x: Tensor, input_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The ids and weights that `forward` uses."""
        return self._route(self._logits(x), input_ids)

    def _arithmetic(self) -> Arithmetic:
        return INVARIANT if _sides(self.experts)[0].batch_invariant else FASTEST

    def _routes_plainly(self) -> bool:
        return self.token_experts is None and self.selector is None and self.expert_scale is None

    def _has_stages(self) -> bool:
        return (
            self.latent is not None
            or self.norms is not None
            or self.output_bias is not None
            or self.zero_experts > 0
        )

    def _is_plain_block(self) -> bool:
        return (
            self.logit_cap is None and self.weight_on == "output" and self._arithmetic() is FASTEST
        )

    def _checked(self, x: Tensor) -> Tensor:
        hidden = self.router_weight.shape[1]
        if arguments.tensor("layer", "x", x).shape[-1:] != (hidden,):
            raise ValueError(f"layer: x has shape {list(x.shape)}, but must be [..., {hidden}].")
        if x.device != self.router_weight.device:
            raise ValueError(
                f"layer: x is on {x.device}, but the layer is on {self.router_weight.device}."
            )
        if x.dtype not in FLOATS:
            raise TypeError(
                f"layer: x has dtype {x.dtype}, but must be bfloat16, float16 or float32."
            )
        return x

    def _logits(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if self.norms is not None and self.norms.router is not None:
            x = self.norms.router(x)
        logits = self._arithmetic().logits(x, self.router_weight, self.router_bias)
        return (
            logits if self.logit_cap is None else (logits / self.logit_cap).tanh() * self.logit_cap
        )

    def _route(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen = self._chosen(logits, input_ids)
        if chosen is None:
            ids, weights = self.router(logits)
        else:
            order, weights = self.router(logits.gather(-1, self._rows(chosen)))
            ids = chosen.gather(-1, order.long()).int()
        if self.expert_scale is not None:
            weights = weights * self.expert_scale[self._rows(ids)]
        return ids, weights

    def _chosen(self, logits: Tensor, input_ids: Tensor | None) -> Tensor | None:
        """Each token's experts, where the router does not choose them."""
        if self.token_experts is None:
            return None if self.selector is None else self.selector(logits)[0]
        tokens = arguments.tensor("layer", "input_ids", input_ids)
        if tokens.shape != logits.shape[:-1] or tokens.is_floating_point():
            raise ValueError(
                f"layer: input_ids is {tokens.dtype} {list(tokens.shape)}, but must be integers "
                f"of shape {list(logits.shape[:-1])}."
            )
        return self.token_experts[tokens.long().clamp(0, len(self.token_experts) - 1)].long()

    def _rows(self, ids: Tensor) -> Tensor:
        """Safe to index with. The experts skip an id that this changes."""
        return ids.long().clamp(0, len(self.router_weight) - 1)

    def _result(self, x: Tensor, ids: Tensor, weights: Tensor, run: Run) -> Tensor:
        add, latent, norms = self._shared(x, run), self.latent, self.norms or _NO_NORMS
        if not self._has_stages():
            return run(self.experts, x, ids, weights, weight_on=self.weight_on, add=add)
        linear = self._arithmetic().linear
        inner = x if latent is None else linear(x, latent.down, latent.down_bias)
        inner = inner if norms.input is None else norms.input(inner)
        result = self._routed_sum(inner.to(x.dtype), ids, weights, run)
        result = result if norms.sum is None else norms.sum(result)
        result = result if latent is None else linear(result, latent.up, latent.up_bias).float()
        for term in (add, self.output_bias):
            result = result if term is None else result + term
        return (result if norms.output is None else norms.output(result)).to(x.dtype)

    def _routed_sum(self, x: Tensor, ids: Tensor, weights: Tensor, run: Run) -> Tensor:
        """In FP32, where FP16 could overflow before a norm."""
        norm, add_up = (self.norms or _NO_NORMS).expert, self._arithmetic().sum
        if norm is None:
            out = x.new_empty(x.shape, dtype=torch.float32)
            total = run(self.experts, x, ids, weights, weight_on=self.weight_on, out=out)
        else:
            out = x.new_empty((*ids.shape, x.shape[-1]), dtype=torch.float32)
            slots = run(self.experts, x, ids, torch.ones_like(weights), combine=False, out=out)
            total = add_up(norm(slots, self._rows(ids)) * weights[..., None], -2)
        if self.zero_experts:
            is_zero = ids >= len(self.router_weight) - self.zero_experts
            total = total + x * add_up(weights * is_zero, -1)[..., None]
        return total

    def _shared(self, x: Tensor, run: Run) -> Tensor | None:
        if self.shared is None:
            return None
        ids = x.new_zeros((*x.shape[:-1], 1), dtype=torch.int32)
        if self.shared_gate is None:
            weights = torch.full_like(ids, self.shared_scale, dtype=torch.float32)
        else:
            arithmetic = self._arithmetic()
            weights = arithmetic.sigmoid(arithmetic.logits(x, self.shared_gate[None]))
            weights = weights if self.shared_scale == 1 else weights * self.shared_scale
        if self.norms is None or self.norms.shared is None:
            return run(self.shared, x, ids, weights)
        out = x.new_empty(x.shape, dtype=torch.float32)
        result = run(self.shared, x, ids, torch.ones_like(weights), out=out)
        return self.norms.shared(result) * weights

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


def _check_norms(norms: Norms, device: torch.device, total: int, hidden: int, width: int) -> None:
    for place, norm in vars(arguments.instance("Layer", "norms", norms, Norms)).items():
        if norm is not None:
            rows = (total,) if place == "expert" and norm.gain.dim() == 2 else ()
            size = width if place in LATENT_PLACES else hidden
            _shaped(f"norms.{place}.gain", norm.gain, device, *rows, size)


def _shaped(name: str, value: object, device: torch.device, *sizes: int | str) -> Tensor:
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
    return tensor
