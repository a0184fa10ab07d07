"""Reading vLLM's `MoEActivation` and `FusedMoEQuantConfig`, without importing it."""

from typing import Any

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.activation import KINDS
from octomoe.compat._description import Gating, Matrices
from octomoe.compat._errors import CALL, PACKED, look_up, refuse, require
from octomoe.compat._modes import GPT_OSS, Mode
from octomoe.weight import FIXED_SCALES

_GATINGS = (
    {kind: Gating(kind) for kind in KINDS}
    | {f"{kind}_no_mul": Gating(kind, "ungated") for kind in KINDS if kind != "situ"}
    | {
        "swigluoai": GPT_OSS,
        "swigluoai_uninterleave": Gating(),
        "swiglustep": Gating(limit=7.0, clamp="output"),
    }
)

_FORMATS = {
    None: None,
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
    "int4": "int4",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}
_EIGHT_BIT_FLOATS = (torch.float8_e4m3fn, "fp8", "mxfp8")


def gating_of(
    activation: object,
    alpha: float | None = None,
    beta: float | None = None,
    limit: float | None = None,
    situ_beta: float | None = None,
    situ_linear_beta: float | None = None,
) -> Gating:
    gating = look_up("activation", activation, _GATINGS)
    if gating.kind != "silu" or gating.layout == "ungated":
        for name, value in (("alpha", alpha), ("beta", beta), ("clamp_limit", limit)):
            require(f"gemm1_{name}", value, None, f"it belongs to SwiGLU, not to {activation}")
    if getattr(activation, "value", activation) == "swigluoai_uninterleave" and limit is None:
        refuse("gemm1_clamp_limit", None, "a number for swigluoai_uninterleave")
    if gating.kind == "situ":
        if situ_beta is None:
            refuse("activation", "situ", "another: only a layer has activation_situ_beta")
        is_capped = situ_linear_beta is not None and situ_linear_beta > 0
        return gating.given(gate_cap=situ_beta, up_cap=situ_linear_beta if is_capped else None)
    return gating.given(alpha=alpha, beta=beta, limit=limit)


def quantized(config: Any, w1: Tensor, w2: Tensor) -> tuple[Mode, Matrices, Matrices]:
    if not hasattr(config, "weight_quant_dtype"):
        raise arguments.wrong_type(CALL, "quant_config", config, "vLLM's FusedMoEQuantConfig")
    stored, rounded_to = config.weight_quant_dtype, config.quant_dtype
    if stored not in _FORMATS:
        refuse("quant_config.weight_quant_dtype", stored, f"one of {list(_FORMATS)}")
    mode = Mode(_FORMATS[stored], _precision(stored, rounded_to))
    if rounded_to == "mxfp8":  # Blackwell's kernels, whose weights' scales are then reordered too.
        require("quant_config.is_scale_swizzled", config.is_scale_swizzled, False, PACKED)
    # block_shape is the activations'. A weight-only config may have the weights' alone.
    block = None if stored in FIXED_SCALES else config.block_shape or config._w1.shape
    first = mode.matrices(w1, config.w1_scale, config.w1_zp, config.w1_bias, block)
    second = mode.matrices(w2, config.w2_scale, config.w2_zp, config.w2_bias, block)
    if stored == "nvfp4":
        first = first._replace(global_scale=config.g1_alphas)
        second = second._replace(global_scale=config.g2_alphas)
    else:
        require("quant_config.g1_alphas", config.g1_alphas, None, PACKED)
    return mode, first, second


def _precision(stored: object, rounded_to: object) -> str:
    if rounded_to is None:
        return "a16"
    if stored == "mxfp4" and rounded_to in _EIGHT_BIT_FLOATS:
        return "fast"
    # With NVFP4 activations the scales are swizzled, and the alphas include the activations' own.
    if rounded_to != stored or isinstance(stored, str):
        refuse(
            "quant_config.quant_dtype",
            rounded_to,
            "None, that of FP8 or INT8 weights, or FP8 with MXFP4 weights",
        )
    return "auto"
