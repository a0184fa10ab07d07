"""FlashInfer's FP8 block-scale layer, which here also runs on Hopper and on CPUs."""

from typing import NamedTuple

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.compat import _calls
from octomoe.compat._description import Gating, Matrices, Rule, Stack
from octomoe.compat._errors import CALL, PACKED, look_up, refuse, require, reworded, shaped

__all__ = ["trtllm_fp8_block_scale_moe"]

_BLOCK = 128


class _Method(NamedTuple):
    score: str
    renormalize: bool
    biased_and_scaled: bool = False
    #: Chooses on the logits, and scores the chosen. A sigmoid first would tie all large logits.
    scored_after: bool = False


_DEEPSEEK, _LLAMA4, _SIGMOID_RENORM = 2, 3, 6
_METHODS = {
    0: _Method("softmax", False),  # Default
    1: _Method("softmax", True),  # Renormalize
    _DEEPSEEK: _Method("sigmoid", True, biased_and_scaled=True),
    _LLAMA4: _Method("sigmoid", False, scored_after=True),
    4: _Method("softmax", True),  # RenormalizeNaive
    5: _Method("none", False),  # TopK
    _SIGMOID_RENORM: _Method("sigmoid", True),
    7: _Method("sigmoid", True, biased_and_scaled=True),  # MiniMax2
    8: _Method("sigmoid", False),  # Sigmoid
    9: _Method("sigmoid", False, scored_after=True),  # TopKSigmoid
    11: _Method("sigmoid", True, True, True),  # LogitBiasSigmoidRenorm
    12: _Method("sigmoid", False, True, True),  # LogitBiasSigmoid
}

_SWIGLU = 3
_GATINGS = {
    _SWIGLU: Gating("silu", "up_gate"),
    4: Gating("gelu", "up_gate"),
    6: Gating("relu2", "ungated"),
}

_NAMES = {
    "x": "hidden_states",
    "x_scale": "hidden_states_scale",
    "logits": "routing_logits",
    "bias": "routing_bias",
    "router.bias": "routing_bias",
    "groups": "n_group",
    "top_groups": "topk_group",
    "scale": "routed_scaling_factor",
    "renormalize": "norm_topk_prob",
    "first_expert": "local_expert_offset",
    "activation.alpha": "gemm1_alpha",
    "activation.beta": "gemm1_beta",
    "activation.limit": "gemm1_clamp_limit",
    "out": "output",
    "workspace": "workspace_buffer",
} | {
    f"{ours}.{field}": f"gemm{gemm}_{name}"
    for ours, gemm in (("gate_up", 1), ("gate", 1), ("up", 1), ("down", 2))
    for field, name in (("data", "weights"), ("scale", "weights_scale"), ("bias", "bias"))
}


def _route(rule: Rule, logits: Tensor, scored_after: bool) -> tuple[Tensor, Tensor]:
    if not scored_after:
        return _calls.route(rule, logits)
    ids, chosen = _calls.route(Rule(rule.top_k, "none", False, rule.bias), logits)
    order, weights = _calls.route(rule._replace(bias=None), chosen)
    return ids, torch.empty_like(weights).scatter_(1, order.long(), weights)


def _with_shared(ids: Tensor, weights: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    shared = torch.arange(first, first + count, dtype=ids.dtype, device=ids.device)
    shared = shared.expand(len(ids), count)
    return torch.cat([ids, shared], 1), torch.cat([weights, weights.new_ones(shared.shape)], 1)


def _replay_rows(replay: object, logits: Tensor, top_k: int) -> Tensor:
    rows = shaped("routing_replay_out", replay, "tokens or more, top_k", None, top_k)[: len(logits)]
    require("routing_replay_out.dtype", rows.dtype, torch.int16, "it receives ids")
    require("routing_replay_out.device", rows.device, logits.device, "the logits are there")
    return shaped("routing_replay_out", rows, "tokens or more, top_k", len(logits), top_k)


@reworded(_NAMES)
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    num_fused_shared_experts: int | None = None,
    activation_type: int = _SWIGLU,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: Tensor | None = None,
    gemm2_bias: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Tensor:
    """Routes over all the experts, and returns the local ones' sum in BF16, `[tokens, hidden]`.

    Args:
        routing_bias: Counts in routing types 2, 7, 11 and 12, as in FlashInfer.
        hidden_states: FP8, or 16-bit with no scale.
        hidden_states_scale: `[hidden / 128, tokens]`.
        gemm1_weights: FP8 `[local experts, 2 * intermediate, hidden]`, up first, with 128x128
            scales.
        routed_scaling_factor: Goes into the routing weights, in the same four types.
        enable_pdl: Not needed, nor `tune_max_num_tokens`: the library plans its own launches.
        activation_type: 3 SwiGLU, 4 GeGLU or 6 ungated ReLU squared.
    """
    require("use_shuffled_weight", use_shuffled_weight, False, PACKED)
    require("weight_layout", weight_layout, 0, PACKED)
    require("do_finalize", do_finalize, True, "the rows in FlashInfer's own order are not kept")
    require("fp8_quantization_type", fp8_quantization_type, 1, "only DeepSeekFp8 is supported")
    tokens, hidden = shaped("hidden_states", hidden_states, "tokens, hidden", None, None).shape
    for name, valid, whole in (
        ("valid_hidden_size", valid_hidden_size, hidden),
        ("valid_intermediate_size", valid_intermediate_size, intermediate_size),
    ):
        if valid not in (None, whole):
            refuse(name, valid, f"None or {whole}: any size runs, so pass unpadded tensors")
    logits = shaped("routing_logits", routing_logits, "tokens, num_experts", tokens, num_experts)
    x_scale = None
    if hidden_states_scale is not None:
        meaning, blocks = "hidden / 128, tokens", -(-hidden // _BLOCK)
        x_scale = shaped("hidden_states_scale", hidden_states_scale, meaning, blocks, tokens).T

    method = look_up("routing_method_type", routing_method_type, _METHODS)
    if routing_method_type == _LLAMA4:
        require("top_k", top_k, 1, "the routing type is Llama4")
    renormalize = norm_topk_prob if routing_method_type == _SIGMOID_RENORM else method.renormalize
    rule = Rule(top_k, method.score, renormalize)
    if method.biased_and_scaled:
        factor = 1.0 if routed_scaling_factor is None else routed_scaling_factor
        rule = rule._replace(bias=routing_bias, scale=factor)
    if routing_method_type == _DEEPSEEK and n_group not in (None, 0, 1):
        groups = arguments.integer(CALL, "n_group", n_group)
        rule = rule._replace(
            groups=groups, top_groups=arguments.integer(CALL, "topk_group", topk_group)
        )

    gating = look_up("activation_type", activation_type, _GATINGS)
    numbers = {"alpha": gemm1_alpha, "beta": gemm1_beta, "limit": gemm1_clamp_limit}
    if activation_type != _SWIGLU:
        for name, value in numbers.items():
            require(f"activation.{name}", value, None, "it belongs to SwiGLU")
    shared = arguments.integer(CALL, "num_fused_shared_experts", num_fused_shared_experts or 0)
    if shared:
        require("local_num_experts", local_num_experts, num_experts, "shared experts are fused")
    held = arguments.integer(CALL, "local_num_experts", local_num_experts) + shared
    last = max(0, arguments.integer(CALL, "num_experts", num_experts) - local_num_experts)
    if not 0 <= arguments.integer(CALL, "local_expert_offset", local_expert_offset) <= last:
        refuse("local_expert_offset", local_expert_offset, f"from 0 to {last}")
    if isinstance(gemm2_weights, Tensor) and gemm2_weights.dim() == 3:
        meaning = "local_num_experts, hidden, intermediate_size"
        shaped("gemm2_weights", gemm2_weights, meaning, held, hidden, intermediate_size)
    stack = Stack(
        Matrices(gemm1_weights, gemm1_weights_scale, None, gemm1_bias, (_BLOCK, _BLOCK), "fp8"),
        Matrices(gemm2_weights, gemm2_weights_scale, None, gemm2_bias, (_BLOCK, _BLOCK), "fp8"),
        gating.given(**numbers),
        "auto",
        local_expert_offset,
        num_experts + shared,
    )

    replay = None if routing_replay_out is None else _replay_rows(routing_replay_out, logits, top_k)
    if output is None:
        output = hidden_states.new_empty((tokens, hidden), dtype=torch.bfloat16)
    if replay is None and not (shared or method.scored_after):
        inputs: tuple[Tensor, ...] = (hidden_states, logits)
        return _calls.run(
            stack, inputs, output, rule=rule, x_scale=x_scale, workspace=workspace_buffer
        )
    ids, weights = _route(rule, logits, method.scored_after)
    slots = _with_shared(ids, weights, num_experts, shared) if shared else (ids, weights)
    result = _calls.run(
        stack, (hidden_states, *slots), output, x_scale=x_scale, workspace=workspace_buffer
    )
    if replay is not None:
        replay.copy_(ids)
    return result
