"""vLLM's expert functions. None applies a routed scaling factor: it belongs in `topk_weights`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octomoe.compat import _calls, _modes
from octomoe.compat._description import Gating, Matrices, Stack
from octomoe.compat._errors import ENGINE_NAMES, look_up, refuse, require, reworded, shaped
from octomoe.compat.vllm.config import gating_of, quantized

_NAMES = ENGINE_NAMES | {
    "num_experts": "global_num_experts",
    "gate_up.global_scale": "quant_config.g1_alphas",
    "down.global_scale": "quant_config.g2_alphas",
}


@reworded(_NAMES)
def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: object = "silu",
    apply_router_weight_on_input: bool = False,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    allow_deep_gemm: bool = False,
    quant_config: Any = None,
) -> Tensor:
    """Each token's weighted sum over its experts, `[tokens, hidden]`.

    Args:
        w1: `[experts, 2 * intermediate, hidden]`, gate first.
        w2: `[experts, hidden, intermediate]`.
        activation: A name, or a `MoEActivation`.
        per_channel_quant: Not needed, since the scales' shapes say the same.
        a1_scale: Not needed, nor `a2_scale`: activation scales are dynamic.
        allow_deep_gemm: Not needed, since the library picks its own kernel.
        quant_config: A `FusedMoEQuantConfig`, in place of the flags, scales and `block_shape`.
    """
    if not isinstance(inplace, bool):
        refuse("inplace", inplace, "True or False. Pass activation and all after it by keyword")
    flags = (use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16, use_int4_w4a16)
    if quant_config is None:
        mode = _modes.from_flags(*flags)
        gate_up = mode.matrices(w1, w1_scale, w1_zp, None, block_shape)
        down = mode.matrices(w2, w2_scale, w2_zp, None, block_shape)
        gating = gating_of(activation)
    else:
        given = (w1_scale, w2_scale, w1_zp, w2_zp, block_shape)
        if any(flags) or any(value is not None for value in given):
            refuse("quant_config", type(quant_config), "None beside a flag, scale or block_shape")
        mode, gate_up, down = quantized(quant_config, w1, w2)
        numbers = quant_config.gemm1_alpha, quant_config.gemm1_beta, quant_config.gemm1_clamp_limit
        gating = gating_of(activation, *numbers)
    total = None if global_num_experts == -1 else global_num_experts
    return _calls.run(
        Stack(gate_up, down, gating, mode.precision, num_experts=total, expert_map=expert_map),
        (hidden_states, topk_ids, topk_weights),
        _calls.result_for(hidden_states, inplace),
        weight_on="gate_up" if apply_router_weight_on_input else "output",
    )


@reworded({})
def deep_gemm_moe_fp8(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: object = "silu",
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
) -> Tensor:
    """`fused_experts` for FP8 with 128x128 scales, at any size and with any `expert_map`."""
    return fused_experts(
        *(hidden_states, w1, w2, topk_weights, topk_ids, inplace, activation),
        use_fp8_w8a8=True,
        global_num_experts=global_num_experts,
        expert_map=expert_map,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        block_shape=(128, 128),
    )


def _untransposed(name: str, view: Tensor, scale: Tensor) -> Matrices:
    data = shaped(name, view, "experts, inputs, outputs", None, None, None).transpose(1, 2)
    if data.stride(2) != 1 and data.shape[2] > 1:
        refuse(f"{name}.stride(1)", data.stride(2), "1, as in weight.transpose(1, 2)")
    return Matrices(data, scale, format="fp8")


@reworded(_NAMES | {"x": "a", "ids": "topk_ids_", "gate_up.data": "w1_q", "down.data": "w2_q"})
def cutlass_moe_fp8(
    a: Tensor,
    w1_q: Tensor,
    w2_q: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids_: Tensor,
    ab_strides1: Tensor,
    c_strides1: Tensor,
    ab_strides2: Tensor,
    c_strides2: Tensor,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.half,
    expert_map: Tensor | None = None,
    apply_router_weight_on_input: bool = False,
) -> Tensor:
    """SwiGLU experts in FP8, with a scale for each expert or channel.

    Args:
        w1_q: `[experts, hidden, 2 * intermediate]`, a transposed view of the usual storage.
        w2_q: `[experts, intermediate, hidden]`, the same.
        ab_strides1: Not needed, nor the other three: the tensors have their own strides.
        apply_router_weight_on_input: The weights multiply `a`, at any top_k.
    """
    if out_dtype not in (torch.half, torch.bfloat16):
        refuse("out_dtype", out_dtype, "torch.half or torch.bfloat16")
    gate_up, down = _untransposed("w1_q", w1_q, w1_scale), _untransposed("w2_q", w2_q, w2_scale)
    return _calls.run(
        Stack(gate_up, down, Gating(), "auto", expert_map=expert_map),
        (a, topk_ids_, topk_weights),
        shaped("a", a, "tokens, hidden", None, None).new_empty(a.shape, dtype=out_dtype),
        weight_on="input" if apply_router_weight_on_input else "output",
    )


_CPU_KINDS = {0: "silu", 1: None, 2: "gelu", 3: "gelu_tanh"}
_CPU_FP8_W8A8 = 5


@reworded(_NAMES | _modes.CPU_NAMES)
def fused_experts_cpu(
    out: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    is_vnni: bool = True,
    a1_scale: Tensor | None = None,
    act_method: int = 0,
) -> None:
    """vLLM's CPU operator, which fills `out`. It also runs on a GPU.

    Args:
        moe_comp_method: 0 unquantised, 1 INT8, 2 FP8, 4 MXFP4, or 5: FP8 with `hidden_states` in
            FP8 too, and its scale for each token in `a1_scale`.
        is_vnni: Must be False, with weights and scales that were never packed.
        act_method: 0 SwiGLU, 1 gpt-oss's with `alpha` and `limit`, 2 GELU, or 3 its tanh form.
    """
    kind = look_up("act_method", act_method, _CPU_KINDS)
    if kind is not None:
        for name, value in (("alpha", alpha), ("limit", limit)):
            require(name, value, None, "it belongs to act_method 1")
    gating = _modes.cpu_swiglu(alpha, limit) if kind is None else Gating(kind)
    first, second = (w1, w1_scale, w1_zero, w1_bias), (w2, w2_scale, w2_zero, w2_bias)
    _calls.run(
        _modes.cpu_stack(moe_comp_method, is_vnni, first, second, block_size, gating),
        (hidden_states, topk_ids, topk_weights),
        out,
        x_scale=a1_scale if moe_comp_method == _CPU_FP8_W8A8 else None,
    )
