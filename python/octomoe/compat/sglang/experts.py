"""SGLang's GPU and CPU kernels. The first applies `routed_scaling_factor` itself, to the sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octomoe.compat import _calls, _modes
from octomoe.compat._description import Gating, Stack
from octomoe.compat._errors import (
    ENGINE_NAMES,
    PACKED,
    look_up,
    refuse,
    require,
    reworded,
    shaped,
)
from octomoe.compat.sglang.config import gating_of

_NAMES = ENGINE_NAMES | {
    "gate_up.bias": "b1",
    "gate.bias": "b1",
    "down.bias": "b2",
    "activation.alpha": "gemm1_alpha",
    "activation.gate_cap": "the cap (gemm1_alpha for situ, gemm1_limit for relu2)",
    "activation.up_cap": "gemm1_limit",
    "activation.limit": "gemm1_limit",
}

#: The unused columns that SGLANG_MOE_PADDING gives W8A8 weights without blocks.
_PADDING = 128
_INPUT_BLOCK = 128


def _is_padded(w1: object, w2: object) -> bool:
    if not (isinstance(w1, Tensor) and isinstance(w2, Tensor) and w1.dim() == w2.dim() == 3):
        return False
    return w1.shape[2] == w2.shape[1] + _PADDING


@reworded(_NAMES)
def fused_experts_impl(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    inplace: bool = False,
    activation: str = "silu",
    is_gated: bool = True,
    apply_router_weight_on_input: bool = False,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    no_combine: bool = False,
    routed_scaling_factor: float | None = None,
    gemm1_alpha: float | None = None,
    gemm1_limit: float | None = None,
    filter_expert: bool = True,
    swiglu_limit: float | None = None,
    gate_up_interleaved: bool = True,
    a1_q: Tensor | None = None,
    fuse_swiglu_interleaved: bool = False,
    defer_sum: bool = False,
    no_combine_keep_router_weight: bool = True,
    w2_block_shape: Sequence[int] | None = None,
    gemm1_beta: float | None = None,
) -> Tensor:
    """Each token's weighted sum over its experts, `[tokens, hidden]`.

    Args:
        w1: `[experts, 2 * intermediate, hidden]`, gate first; interleaved with `gemm1_alpha`.
        w2: `[experts, hidden, intermediate]`.
        per_channel_quant: Not needed, since the scales' shapes say the same.
        a1_scale: The scales of `a1_q`. Otherwise not needed, nor `a2_scale`.
        no_combine: Returns `[tokens, top_k, hidden]`, without `routed_scaling_factor`.
        filter_expert: Makes gated `"gelu"` its tanh form. An id of -1 is skipped either way.
        a1_q: `hidden_states` in FP8, with a scale for each token and 128 columns.
    """
    require("fuse_swiglu_interleaved", fuse_swiglu_interleaved, False, PACKED)
    require("defer_sum", defer_sum, False, "use no_combine for the separate slots")
    if activation == "gelu" and is_gated and filter_expert:
        activation = "gelu_tanh"
    numbers = (gemm1_alpha, gemm1_beta, gemm1_limit, swiglu_limit)
    gating = gating_of(activation, is_gated, *numbers, gate_up_interleaved)

    mode = _modes.from_flags(use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16, use_int4_w4a16)
    if (use_fp8_w8a8 or use_int8_w8a8) and block_shape is None and _is_padded(w1, w2):
        w1, w2 = w1[..., :-_PADDING], w2[..., :-_PADDING]
    gate_up = mode.matrices(w1, w1_scale, w1_zp, b1, block_shape)
    down = mode.matrices(w2, w2_scale, w2_zp, b2, w2_block_shape or block_shape)

    x, x_scale = shaped("hidden_states", hidden_states, "tokens, hidden", None, None), None
    if a1_q is not None:
        if gate_up.block is None or gate_up.block[1] != _INPUT_BLOCK:
            refuse("block_shape", block_shape, f"[rows, {_INPUT_BLOCK}] with a1_q")
        x_scale = shaped("a1_scale", a1_scale, "tokens, blocks of a1_q", None, None)[: len(x)]
        x = shaped("a1_q", a1_q, "tokens or more, hidden", None, x.shape[1])[: len(x)]

    factor = 1.0 if routed_scaling_factor is None or no_combine else routed_scaling_factor
    if no_combine:
        require("inplace", inplace, False, "no_combine gives a result of another shape")
        top_k = shaped("topk_ids", topk_ids, "tokens, top_k", None, None).shape[1]
        out = hidden_states.new_empty((len(x), top_k, x.shape[1]))
        if not (no_combine_keep_router_weight or apply_router_weight_on_input):
            topk_weights = torch.ones_like(topk_ids, dtype=torch.float32)
    else:
        out = _calls.result_for(hidden_states, inplace)
    return _calls.run(
        Stack(gate_up, down, gating, mode.precision),
        (x, topk_ids, topk_weights),
        out,
        x_scale=x_scale,
        scale=factor,
        weight_on="gate_up" if apply_router_weight_on_input else "output",
        combine=not no_combine,
    )


_CPU_KINDS = {None: "silu", "silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"}


@reworded(ENGINE_NAMES | _modes.CPU_NAMES)
def fused_experts_cpu(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    w1_bias: Tensor | bool | None = None,
    w2_bias: Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    is_vnni: bool | None = None,
    activation: str | None = None,
) -> Tensor:
    """SGLang's CPU operator, which has no scaling factor. It also runs on a GPU.

    Args:
        moe_comp_method: 0 unquantised, 1 INT8, 2 FP8 or 4 MXFP4.
        alpha: With `limit`, gives gpt-oss's activation, on interleaved rows.
        is_vnni: Must be False, with weights and scales that were never packed. It may also come
            straight after `block_size`, as in the releases before the biases.
    """
    if isinstance(w1_bias, bool):
        w1_bias, is_vnni = None, w1_bias
    gating = Gating(look_up("activation", activation, _CPU_KINDS))
    if alpha is not None or limit is not None:
        require("activation", gating.kind, "silu", "alpha and limit belong to SwiGLU")
        gating = _modes.cpu_swiglu(alpha, limit)
    first, second = (w1, w1_scale, w1_zero, w1_bias), (w2, w2_scale, w2_zero, w2_bias)
    return _calls.run(
        _modes.cpu_stack(moe_comp_method, is_vnni, first, second, block_size, gating),
        (hidden_states, topk_ids, topk_weights),
        _calls.result_for(hidden_states, inplace),
    )
