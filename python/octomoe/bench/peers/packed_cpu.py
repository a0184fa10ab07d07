"""The weight-only FP8 kernel for CPUs that SGLang has, and vLLM has a copy of."""

from collections.abc import Sequence
from typing import Any

import torch

import octomoe as om
from octomoe.bench.data import stacked_weights
from octomoe.bench.peers.contender import Contender, Layer, whole_layer

_FP8_W8A16 = 2


def _layer(operators: Any, experts: om.Experts) -> Layer:
    gate_up, down = stacked_weights(experts)
    if down.format != "fp8" or down.block is None or experts.num_experts != len(down.data):
        raise ValueError("it needs FP8 weights with block scales, and every expert on one rank")
    operator = operators.fused_experts_cpu.default
    fixed = {
        "w1": operators.convert_weight_packed(gate_up.data),
        "w2": operators.convert_weight_packed(down.data),
        "is_vnni": True,
        "moe_comp_method": _FP8_W8A16,
        "w1_scale": gate_up.scale,
        "w2_scale": down.scale,
        "block_size": down.block,
        "inplace": False,
        "act_method": 0,
    }
    # The two libraries order their arguments differently, and all the others are optional.
    names = [argument.name for argument in operator._schema.arguments]

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        given = {"out": out, "hidden_states": x, "topk_ids": ids, "topk_weights": weights, **fixed}
        result = operator(*map(given.get, names))
        return out if result is None else result

    return layer


def contender(name: str, operators: Any, copies: Sequence[om.Experts]) -> Contender:
    """`operators` is the library's namespace in `torch.ops`."""
    return whole_layer(name, [_layer(operators, copy) for copy in copies])
