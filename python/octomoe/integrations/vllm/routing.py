"""The steps of vLLM's routing that we can take over: the router's product and its rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octomoe import _native
from octomoe.compat._description import Rule

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")

#: Each makes a router do more than apply a rule to the logits.
_EXTRAS = ("eplb_state", "bias_vl", "_hash_indices_table", "custom_routing_function")


def rule_of(router: Any) -> Rule | None:
    """The rule that `router` applies, if we have it."""
    kind = type(router).__name__
    if (
        kind not in _ROUTERS
        or router.scoring_func not in _SCORES
        or getattr(router, "num_fused_shared_experts", False)
        or any(getattr(router, name, None) is not None for name in _EXTRAS)
    ):
        return None
    bias = getattr(router, "e_score_correction_bias", None)
    scale = float(getattr(router, "routed_scaling_factor", 1))
    rule = Rule(router.top_k, _SCORES[router.scoring_func], bool(router.renormalize))
    if getattr(router, "use_grouped_topk", kind == "GroupedTopKRouter"):
        groups, experts = router.num_expert_group, router.global_num_experts
        if experts <= groups or experts % groups:  # vLLM then ignores more than the groups.
            return None
        group_score = "max" if bias is None else "top2"
        rule = rule._replace(groups=groups, top_groups=router.topk_group, group_score=group_score)
    elif kind == "CPURouter" and rule.score == "softmax":
        return rule
    return rule._replace(bias=bias, scale=scale)


def take_small_products(gate: Any) -> None:
    """Has a router's matrix multiply a few tokens with our kernel, where vLLM would use cuBLAS."""
    if type(gate).__name__ == "GateLinear" and gate.is_unquantized and gate.bias is None:
        gate.forward = functools.partial(_logits, gate, gate.forward)


def _logits(gate: Any, own: Callable[[Tensor], Any], x: Tensor) -> Any:
    if not torch.compiler.is_compiling() and not gate.allow_ll_bf16_gemm and x.dim() == 2:
        weight = gate.weight
        logits = x.new_empty((len(x), len(weight)), dtype=gate.out_dtype or x.dtype)
        if _native.try_logits((x, weight, logits)):
            return (logits, None) if gate.return_bias else logits
    return own(x)
