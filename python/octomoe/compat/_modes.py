"""The two ways in which vLLM and SGLang alike say how their weights are quantised."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.compat._description import Gating, Matrices, Stack
from octomoe.compat._errors import CALL, PACKED, look_up, refuse, require


class Mode(NamedTuple):
    format: str | None
    precision: str

    def matrices(
        self,
        data: Tensor,
        scale: Tensor | None,
        zero: Tensor | None,
        bias: Tensor | None,
        block_shape: Sequence[int] | None,
    ) -> Matrices:
        """In `block_shape`, 0 rows means groups along each row, and 0 columns no blocks."""
        if block_shape is None:
            return Matrices(data, scale, zero, bias, None, self.format)
        rows, cols = arguments.extent(CALL, "block_shape", block_shape)
        if cols <= 0:
            return Matrices(data, scale, zero, bias, None, self.format)
        unsigned = self == _FLAGS["use_int8_w8a16"]
        return Matrices(
            data, scale, zero, bias, (rows or 1, cols), "uint8" if unsigned else self.format
        )


_FLAGS = {
    "use_fp8_w8a8": Mode("fp8", "auto"),
    "use_int8_w8a8": Mode("int8", "auto"),
    "use_int8_w8a16": Mode("int8", "a16"),
    "use_int4_w4a16": Mode("int4", "a16"),
}


def from_flags(*flags: bool) -> Mode:
    """From `use_fp8_w8a8`, `use_int8_w8a8`, `use_int8_w8a16` and `use_int4_w4a16`."""
    chosen = [name for name, flag in zip(_FLAGS, flags, strict=True) if flag]
    if len(chosen) > 1:
        refuse(chosen[1], True, f"False, since {chosen[0]} is True")
    return _FLAGS[chosen[0]] if chosen else Mode(None, "a16")


#: The CPU operators' `moe_comp_method`. 3 takes INT4 only as packed for them, and 5 is vLLM's.
_CPU_FORMATS = {0: None, 1: "int8", 2: "fp8", 4: "mxfp4", 5: "fp8"}
_CPU_INT4 = 3

GPT_OSS = Gating("silu", "interleaved", alpha=1.702, beta=1.0, limit=7.0)


def cpu_stack(
    method: int,
    is_vnni: object,
    first: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    second: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    block_size: Sequence[int] | None,
    gating: Gating,
) -> Stack:
    """For `fused_experts_cpu`. `first` and `second` are data, scale, zero and bias."""
    require("is_vnni", is_vnni, False, PACKED)
    if method == _CPU_INT4:
        refuse("moe_comp_method", method, f"another than INT4 W4A8: {PACKED}")
    format = look_up("moe_comp_method", method, _CPU_FORMATS)
    block = block_size if format == "fp8" else None
    return Stack(Matrices(*first, block, format), Matrices(*second, block, format), gating, "a16")


def cpu_swiglu(alpha: float | None, limit: float | None) -> Gating:
    for name, value in (("alpha", alpha), ("limit", limit)):
        if value is None:
            refuse(name, None, "a number: the interleaved SwiGLU needs both alpha and limit")
    return GPT_OSS.given(alpha=alpha, limit=limit)


CPU_NAMES = {
    "gate_up.zero": "w1_zero",
    "down.zero": "w2_zero",
    "gate_up.block": "block_size",
    "activation.alpha": "alpha",
    "activation.limit": "limit",
}
