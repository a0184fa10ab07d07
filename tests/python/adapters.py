"""A Case, as the peers' functions take it."""

import dataclasses

import torch

import octomoe as om
from cases import make_case
from conftest import Backend
from model import quantize_rows
from octomoe.compat import flashinfer, sglang, vllm

#: The arguments that name each way to quantise, and the options that make such weights.
MODES = {
    "bf16": ({}, {"format": "bf16"}),
    "fp16": ({}, {"format": "fp16", "dtype": torch.float16}),
    "fp32": ({}, {"format": "fp32", "dtype": torch.float32}),
    "fp8 tensor": ({"use_fp8_w8a8": True}, {"scales": "tensor"}),
    "fp8 channel": ({"use_fp8_w8a8": True, "per_channel_quant": True}, {"scales": "channel"}),
    "fp8 block": ({"use_fp8_w8a8": True, "block_shape": [128, 128]}, {}),
    "fp8 small block": ({"use_fp8_w8a8": True, "block_shape": [64, 128]}, {"scales": (64, 128)}),
    "int8 channel": (
        {"use_int8_w8a8": True, "per_channel_quant": True},
        {"format": "int8", "scales": "channel"},
    ),
    "int8 block": ({"use_int8_w8a8": True, "block_shape": [128, 128]}, {"format": "int8"}),
    "w8a16": ({"use_int8_w8a16": True}, {"format": "int8", "scales": "channel"}),
} | {
    f"w{bits}a16 group{', zero points' if zero else ''}": (
        {f"use_int{bits}_w{bits}a16": True, "block_shape": [0, 64]},
        {"format": format, "scales": (1, 64), "zero": zero, "scale_dtype": torch.bfloat16},
    )
    for bits, format, zeros in ((8, "uint8", "plain"), (4, "int4", "packed"))
    for zero in (None, zeros)
}


def engine_case(device, mode="fp8 block", **options):
    """A case, and its quantisation arguments for vLLM or SGLang."""
    flags, weight_options = MODES[mode]
    precision = "auto" if {"use_fp8_w8a8", "use_int8_w8a8"} & set(flags) else "a16"
    case = make_case(Backend(device, precision), **weight_options | options)
    first, second = stacked(case), case.experts.down
    scales = {"w1_scale": first.scale, "w2_scale": second.scale}
    return case, flags | scales | {"w1_zp": first.zero, "w2_zp": second.zero}


def stacked(case, order=slice(None)):
    """Gate and up in one tensor. A pair's scales are then blocked half by half."""
    first = case.experts.gate_up
    if not isinstance(first, tuple):
        return first
    data, scale = ([getattr(half, name) for half in first[order]] for name in ("data", "scale"))
    return _Stacked(torch.cat(data, 1), torch.cat(scale, 1))


@dataclasses.dataclass
class _Stacked:
    data: torch.Tensor
    scale: torch.Tensor
    zero: None = None


def tensors(case):
    """The first five arguments of most of the functions."""
    return case.x, stacked(case).data, case.experts.down.data, case.weights, case.ids


def make_input_fp8(case):
    case.x, case.options["x_scale"] = quantize_rows(case.x)


def flashinfer_case(device, *, total=8, top_k=2, first=0, tokens=5, **options):
    """A case whose routing is yet to be set, and the arguments that go with it."""
    options = {"experts": total, "layout": "up_gate"} | options
    case = make_case(Backend(device, "auto"), tokens=tokens, top_k=1, **options)
    held = len(case.experts.down.data)
    case.change_experts(first_expert=first, num_experts=max(total, held))
    make_input_fp8(case)
    gemm1 = stacked(case, slice(None, None, -1))
    return case, {
        "routing_logits": torch.randn(tokens, total, device=device),
        "routing_bias": None,
        "hidden_states": case.x,
        "hidden_states_scale": case.options["x_scale"].T.contiguous(),
        "gemm1_weights": gemm1.data,
        "gemm1_weights_scale": gemm1.scale,
        "gemm2_weights": case.experts.down.data,
        "gemm2_weights_scale": case.experts.down.scale,
        "num_experts": total,
        "top_k": top_k,
        "n_group": None,
        "topk_group": None,
        "intermediate_size": case.experts.down.shape[2],
        "local_expert_offset": first,
        "local_num_experts": min(held, total),
        "routed_scaling_factor": None,
    }


def entry_points(case, factor=1.0):
    """Every function that computes experts, from x and logits, for a case with FP8 blocks.

    The routing is a renormalised sigmoid, and each gets `factor` where its peer would.
    """
    first, second = case.experts.gate_up, case.experts.down
    matrices, scales = (first.data, second.data), (first.scale, second.scale)
    fp8 = MODES["fp8 block"][0] | dict(zip(("w1_scale", "w2_scale"), scales, strict=True))
    held, _, intermediate = second.shape
    top_k = case.ids.shape[1]
    up_first = [
        tensor.roll(tensor.shape[1] // 2, 1) for tensor in (first.data.float(), first.scale)
    ]
    up_first[0] = up_first[0].to(first.data.dtype)

    def routed(x, logits, factor):
        return vllm.grouped_topk(x, logits, top_k, True, 1, 1, "sigmoid", None, factor)

    def scaled(x, logits):
        return x, *matrices, *routed(x, logits, factor)

    def unscaled(x, logits):
        return x.clone(), *matrices, *routed(x, logits, 1.0)

    def configured(function, x, logits):
        chosen = sglang.StandardTopKOutput(*routed(x, logits, 1.0), logits)
        config = sglang.MoeRunnerConfig(routed_scaling_factor=factor)
        return function(x.clone(), *matrices, chosen, config, **fp8)

    def in_place(x, logits):
        given = unscaled(x, logits)
        sglang.inplace_fused_experts(*given, **fp8, routed_scaling_factor=factor)
        return given[0]

    def vllm_cpu(x, logits):
        out = torch.empty_like(x)
        weights = (2, *scales, None, None, [128, 128])
        vllm.fused_experts_cpu(out, *scaled(x, logits), *weights, is_vnni=False)
        return out

    def trtllm(x, logits):
        sizes = (held, top_k, None, None, intermediate, 0, held)
        return flashinfer.trtllm_fp8_block_scale_moe(
            logits, None, x, None, *up_first, second.data, second.scale, *sizes, factor, 2
        )

    return {
        "vllm.fused_experts": lambda *given: vllm.fused_experts(*scaled(*given), **fp8),
        "vllm.deep_gemm_moe_fp8": lambda x, logits: vllm.deep_gemm_moe_fp8(
            x, *matrices, *scales, *routed(x, logits, factor)
        ),
        "vllm.fused_experts_cpu": vllm_cpu,
        "sglang.fused_experts": lambda *given: configured(sglang.fused_experts, *given),
        "sglang.fused_moe": lambda *given: configured(sglang.fused_moe, *given),
        "sglang.fused_experts_impl": lambda *given: sglang.fused_experts_impl(
            *unscaled(*given), **fp8, routed_scaling_factor=factor
        ),
        "sglang.inplace_fused_experts": in_place,
        "sglang.outplace_fused_experts": lambda *given: sglang.outplace_fused_experts(
            *unscaled(*given), **fp8, routed_scaling_factor=factor
        ),
        "sglang.fused_experts_cpu": lambda *given: sglang.fused_experts_cpu(
            *scaled(*given), False, 2, *scales, None, None, [128, 128], False
        ),
        "flashinfer.trtllm_fp8_block_scale_moe": trtllm,
    }


def cutlass(case, *routing, **options):
    first, second = case.experts.gate_up, case.experts.down
    _, hidden, intermediate = second.shape
    strides = [
        case.ids.new_full((len(second.data),), size, dtype=torch.int64)
        for size in (hidden, 2 * intermediate, intermediate, hidden)
    ]
    x, weights, ids = routing or (case.x, case.weights, case.ids)
    return vllm.cutlass_moe_fp8(
        x,
        first.data.mT,
        second.data.mT,
        first.scale,
        second.scale,
        weights,
        ids,
        *strides,
        **options,
    )


def gpt_oss(**numbers):
    return om.Activation("silu", **{"alpha": 1.702, "beta": 1, "limit": 7} | numbers)
