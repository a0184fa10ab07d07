"""SGLang's two small types, and the meaning of its activation options."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.activation import KINDS
from octomoe.compat._description import Gating
from octomoe.compat._errors import CALL, refuse, require
from octomoe.compat._modes import GPT_OSS

_SITU_GATE_CAP = 4.0  #: Where `gemm1_alpha` is None.


class StandardTopKOutput(NamedTuple):
    topk_weights: Tensor
    topk_ids: Tensor
    router_logits: Tensor | None


@dataclass
class MoeRunnerConfig:
    """A layer's options. Of the first nine, only the two counts of experts affect a call."""

    num_experts: int | None = None
    num_local_experts: int | None = None
    hidden_size: int | None = None
    intermediate_size_per_partition: int | None = None
    layer_id: int | None = None
    top_k: int | None = None
    num_fused_shared_experts: int | None = None
    params_dtype: torch.dtype | None = None
    routing_method_type: int | None = None
    activation: str = "silu"
    is_gated: bool = True
    apply_router_weight_on_input: bool = False
    inplace: bool = True
    no_combine: bool = False
    routed_scaling_factor: float | None = None
    gemm1_alpha: float | None = None
    gemm1_clamp_limit: float | None = None
    gemm1_beta: float | None = None
    swiglu_limit: float | None = None
    gate_up_interleaved: bool = True
    no_combine_keep_router_weight: bool = True


_SAME_NAME = (
    "activation",
    "is_gated",
    "apply_router_weight_on_input",
    "inplace",
    "no_combine",
    "routed_scaling_factor",
    "gemm1_alpha",
    "gemm1_beta",
    "swiglu_limit",
    "gate_up_interleaved",
    "no_combine_keep_router_weight",
)


def options_of(config: Any) -> dict[str, Any]:
    """As `fused_experts_impl` takes them. A config of SGLang's own may lack the later fields."""
    if not hasattr(config, "gemm1_clamp_limit"):
        raise arguments.wrong_type(CALL, "moe_runner_config", config, "a MoeRunnerConfig")
    holds_all = config.num_experts is not None and config.num_experts == config.num_local_experts
    options = {name: getattr(config, name) for name in _SAME_NAME if hasattr(config, name)}
    return options | {"gemm1_limit": config.gemm1_clamp_limit, "filter_expert": not holds_all}


def gating_of(
    activation: str,
    is_gated: bool,
    alpha: float | None,
    beta: float | None,
    limit: float | None,
    swiglu_limit: float | None,
    interleaved: bool,
) -> Gating:
    """`interleaved` counts only with "silu" and `alpha`. Other activations reuse its numbers."""
    arguments.choice(CALL, "activation", activation, KINDS)
    if activation != "silu" or not is_gated:
        gating = Gating(activation, "gate_up" if is_gated else "ungated")
        if activation == "situ":
            require("is_gated", is_gated, True, '"situ" has a gate')
            gating = gating._replace(gate_cap=_SITU_GATE_CAP).given(gate_cap=alpha, up_cap=limit)
            alpha = limit = None
        elif activation == "relu2" and not is_gated:
            gating, limit = gating.given(gate_cap=limit), None
        numbers = {"gemm1_alpha": alpha, "gemm1_beta": beta, "gemm1_limit": limit}
        for name, value in (numbers | {"swiglu_limit": swiglu_limit}).items():
            require(name, value, None, 'it belongs to gated "silu"')
        return gating
    if limit is None:
        if alpha is not None:
            refuse("gemm1_limit", None, "a number with gemm1_alpha")
        return Gating().given(beta=beta, limit=swiglu_limit)
    require("swiglu_limit", swiglu_limit, None, "gemm1_limit is the limit here")
    if alpha is None:
        return Gating(clamp="output").given(beta=beta, limit=limit)
    gating = GPT_OSS if interleaved else GPT_OSS._replace(layout="gate_up")
    return gating.given(alpha=alpha, beta=beta, limit=limit)
