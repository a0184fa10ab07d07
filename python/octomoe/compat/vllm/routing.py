"""vLLM's routers, and its sort."""

from typing import Any

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe._subset import looked_up
from octomoe.compat import _calls
from octomoe.compat._description import Rule
from octomoe.compat._errors import CALL, look_up, refuse, require, reworded, shaped
from octomoe.sorting import sort

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid"}
_NAMES = {
    "logits": "gating_output",
    "top_k": "topk",
    "groups": "num_expert_group",
    "top_groups": "topk_group",
    "bias": "e_score_correction_bias",
    "router.bias": "e_score_correction_bias",
    "scale": "routed_scaling_factor",
}


def _route(rule: Rule, hidden_states: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = len(shaped("hidden_states", hidden_states, "tokens, hidden", None, None))
    return _calls.route(rule, shaped("gating_output", logits, "tokens, experts", tokens, None))


@reworded(_NAMES)
def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str | None = None,
) -> tuple[Tensor, ...]:
    """FP32 weights and int32 ids, both `[tokens, topk]`, from a softmax.

    A call with `indices_type` or `scoring_func` is written for the later releases, and so also gets
    their third result, `k * tokens + token` for each slot.
    """
    if indices_type not in (None, torch.int32, torch.int64, torch.uint32):
        refuse("indices_type", indices_type, "torch.int32, torch.int64 or torch.uint32")
    score = "softmax" if scoring_func is None else look_up("scoring_func", scoring_func, _SCORES)
    ids, weights = _route(Rule(topk, score, renormalize), hidden_states, gating_output)
    if indices_type is None and scoring_func is None:
        return weights, ids
    slots = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    return weights, ids.to(indices_type or torch.int32), slots.view(topk, len(ids)).T.contiguous()


@reworded(_NAMES)
def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    e_score_correction_bias: Any = None,
    routed_scaling_factor: Any = 1.0,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """FP32 weights, which include `routed_scaling_factor`, and int32 ids.

    A group is ranked by its best two with a bias, and by its best without. The bias and the factor
    may come in either order, as they do in different releases.
    """
    bias, factor = e_score_correction_bias, routed_scaling_factor
    if isinstance(bias, int | float):
        bias, factor = None if isinstance(factor, int | float) else factor, bias
    groups = (num_expert_group, topk_group) if num_expert_group or topk_group else (1, 1)
    score = look_up("scoring_func", scoring_func, _SCORES)
    rule = Rule(topk, score, renormalize, bias, *groups, "max" if bias is None else "top2", factor)
    ids, weights = _route(rule, hidden_states, gating_output)
    if is_padding is None:
        return weights, ids
    padding = shaped("is_padding", is_padding, "tokens", len(ids))[:, None]
    return weights.masked_fill(padding, 0), ids.masked_fill(padding, -1)


@reworded({"ids": "topk_ids", "align": "block_size"})
def moe_align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> tuple[Tensor, ...]:
    """Puts the slots in expert order, with each expert's padded to whole blocks.

    Returns:
        All in int32: the slots, with their number as the filler; each block's expert after
        mapping, or -1; the padded count, `[1]`; and with `return_scatter_idx`, each slot's own
        index or -1 if it was left out, `[slots, 1]`.
    """
    ids = _calls.signed(arguments.tensor(CALL, "topk_ids", topk_ids))
    if ids.dtype not in (torch.int32, torch.int64):
        refuse("topk_ids.dtype", ids.dtype, "torch.int32 or torch.int64")
    if expert_map is not None:
        expert_map = shaped("expert_map", expert_map, "num_experts", num_experts).int()
        if ignore_invalid_experts:
            ids = looked_up(expert_map, ids)
        else:
            reason = "with expert_map it needs ignore_invalid_experts"
            require("return_scatter_idx", return_scatter_idx, False, reason)
    order = sort(ids, num_experts, align=block_size)

    filler = ids.numel()
    length = filler + num_experts * (block_size - 1)
    blocks = -(-length // block_size)
    slots = order.slots.new_full((blocks * block_size if pad_sorted_ids else length,), filler)
    slots[: len(order.slots)] = order.slots.where(order.slots >= 0, filler)

    padded = order.starts[-1:] + (order.counts[-1:] + block_size - 1) // block_size * block_size
    firsts = torch.arange(0, blocks * block_size, block_size, dtype=torch.int32, device=ids.device)
    experts = torch.searchsorted(order.starts, firsts, right=True, out_int32=True) - 1
    experts = experts.where(firsts < padded, -1)
    if expert_map is not None and not ignore_invalid_experts:
        experts = looked_up(expert_map, experts)
    if not return_scatter_idx:
        return slots, experts, padded
    own = torch.arange(filler, dtype=torch.int32, device=ids.device)
    return (
        slots,
        experts,
        padded,
        own.where(((ids >= 0) & (ids < num_experts)).flatten(), -1)[:, None],
    )
