"""Reading vLLM's `MoEActivation` and `FusedMoEQuantConfig`, without importing it."""

from typing import Any

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.activation import KINDS
from octomoe.compat._description import Gating, Matrices
from octomoe.compat._errors import CALL, PACKED, look_up, refuse, require
from octomoe.compat._modes import GPT_OSS, Mode

_GATINGS = (
    {kind: Gating(kind) for kind in KINDS}
    | {f"{kind}_no_mul": Gating(kind, "ungated") for kind in KINDS}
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
}


def gating_of(
    activation: object,
    alpha: float | None = None,
    beta: float | None = None,
    limit: float | None = None,
) -> Gating:
    gating = look_up("activation", activation, _GATINGS)
    if gating.kind != "silu" or gating.layout == "ungated":
        for name, value in (("alpha", alpha), ("beta", beta), ("clamp_limit", limit)):
            require(f"gemm1_{name}", value, None, f"it belongs to SwiGLU, not to {activation}")
    if getattr(activation, "value", activation) == "swigluoai_uninterleave" and limit is None:
        refuse("gemm1_clamp_limit", None, "a number for swigluoai_uninterleave")
    return gating.given(alpha=alpha, beta=beta, limit=limit)


def quantized(config: Any, w1: Tensor, w2: Tensor) -> tuple[Mode, Matrices, Matrices]:
    if not hasattr(config, "weight_quant_dtype"):
        raise arguments.wrong_type(CALL, "quant_config", config, "vLLM's FusedMoEQuantConfig")
    stored, rounded_to = config.weight_quant_dtype, config.quant_dtype
    if stored not in _FORMATS:
        refuse("quant_config.weight_quant_dtype", stored, f"one of {list(_FORMATS)}")
    if rounded_to is not None and (rounded_to != stored or isinstance(stored, str)):
        refuse("quant_config.quant_dtype", rounded_to, "None, or that of FP8 or INT8 weights")
    require("quant_config.g1_alphas", config.g1_alphas, None, PACKED)
    mode = Mode(_FORMATS[stored], "a16" if rounded_to is None else "auto")
    # block_shape is the activations'. A weight-only config may have the weights' alone.
    block = config.block_shape or config._w1.shape
    return (
        mode,
        mode.matrices(w1, config.w1_scale, config.w1_zp, config.w1_bias, block),
        mode.matrices(w2, config.w2_scale, config.w2_zp, config.w2_bias, block),
    )
