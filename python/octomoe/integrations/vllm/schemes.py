"""How a checkpoint stores a layer's experts, told from the method that vLLM would use."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octomoe import _packing
from octomoe.integrations._plugins import Unsupported, check_nvfp4, leave_if, multiplier


@dataclass(frozen=True)
class Stored:
    """One of a matrix's tensors."""

    name: str
    convert: Callable[[Tensor], Tensor] | None = None  #: From the checkpoint's form to ours.


@dataclass(frozen=True)
class Scheme:
    format: str | None = None
    scales: str | None = None  #: One for each "tensor", "channel" or "block".
    block: tuple[int, int] | None = None
    data: Stored = Stored("weight")
    scale: Stored = Stored("weight_scale")
    zero: Stored | None = None
    global_scale: Stored | None = None
    scale_dtype: torch.dtype | None = torch.float32  #: None is the model's.
    unused: tuple[str, ...] = ()  #: In the checkpoint, and so offered to the loader, but not kept.
    may_have_bias: bool = False  #: Even where the model has none.
    precision: str = "auto"

    def __str__(self) -> str:
        if self.format is None:
            return "unquantised weights"
        fast = ", and 8-bit activations where they are faster" * (self.precision == "fast")
        return f"{self.format} weights with a scale for each {self.scales}{fast}"


def _e8m0(scale: Tensor) -> Tensor:
    return scale.to(torch.float8_e8m0fnu).view(torch.uint8) if scale.is_floating_point() else scale


_INPUT_SCALE = ("input_scale",)
_MXFP4 = Scheme(
    "mxfp4", "block", (1, 32), scale=Stored("weight_scale", _e8m0), scale_dtype=torch.uint8
)
_PACKED_MXFP4 = replace(_MXFP4, data=Stored("weight_packed"))
_MXFP8 = replace(_MXFP4, format="fp8")
_NVFP4 = Scheme("nvfp4", "block", (1, 16), scale_dtype=torch.float8_e4m3fn)


def _with_activations(scheme: Scheme, declared: object) -> Scheme:
    """For four-bit weights, "auto" would keep 16-bit activations whatever is declared."""
    return scheme if declared is None else replace(scheme, precision="fast")


def _mxfp4(scheme: Scheme, method: Any) -> Scheme:
    """The key is the model's, or that of `--quantization-config.moe.activation`."""
    return _with_activations(scheme, getattr(method, "activation_key", None))


def _modelopt_nvfp4(method: Any) -> Scheme:
    check_nvfp4(method.quant_config.group_size, method.moe.intermediate_size_per_partition)
    return replace(_NVFP4, global_scale=Stored("weight_scale_2"), unused=_INPUT_SCALE)


def _compressed_nvfp4(method: Any) -> Scheme:
    check_nvfp4(method.group_size, method.moe.intermediate_size_per_partition)
    return replace(
        _NVFP4,
        data=Stored("weight_packed"),
        global_scale=Stored("weight_global_scale", multiplier),
        unused=("input_global_scale",) * (not method.use_a16),
    )


def _block(method: Any) -> tuple[int, int] | None:
    block = getattr(method, "weight_block_size", None)
    return None if block is None else (block[0], block[1])


def _fp8(method: Any) -> Scheme:
    block = _block(method)
    scheme = Scheme("fp8", "block" if block else "tensor", block)
    static = method.quant_config.activation_scheme == "static"
    return replace(scheme, scale=Stored(method.weight_scale_name), unused=_INPUT_SCALE * static)


def _online_fp8(scales: str, method: Any) -> Scheme:
    return Scheme("fp8", scales, _block(method), scale=Stored(method.weight_scale_name))


def _compressed_w8a8(format: str, method: Any) -> Scheme:
    leave_if(not method.weight_quant.symmetric, "the 8-bit weights have zero points")
    strategy = method.weight_quant.strategy
    unused = _INPUT_SCALE * method.static_input_scales
    return Scheme(format, getattr(strategy, "value", strategy), _block(method), unused=unused)


def _integers(bits: int, group_size: int | None, **fields: Any) -> Scheme:
    leave_if(bits not in (4, 8), f"the weights have {bits} bits")
    block = (1, group_size) if group_size and group_size > 0 else None
    format, scales = "int4" if bits == 4 else "uint8", "block" if block else "channel"
    return Scheme(format, scales, block, scale_dtype=None, **fields)


def _compressed_integers(method: Any) -> Scheme:
    weights = method.weight_quant
    leave_if(weights.actorder == "group", "the scales' groups are scattered (activation order)")
    scheme = _integers(
        weights.num_bits,
        weights.group_size,
        data=Stored("weight_packed", _packing.as_bytes),
        zero=None if weights.symmetric else Stored("weight_zero_point", _packing.compressed_zeros),
        unused=("weight_shape",),
    )
    return _with_activations(scheme, method.input_quant)


def _transposed(
    config: Any, codes: Callable[[Tensor], Tensor], zeros: Callable[[Tensor], Tensor] | None
) -> Scheme:
    return _integers(
        config.weight_bits,
        config.group_size,
        data=Stored("qweight", codes),
        scale=Stored("scales", lambda scale: scale.mT),
        zero=None if zeros is None else Stored("qzeros", zeros),
        unused=("qzeros",) * (zeros is None),
    )


def _awq(method: Any) -> Scheme:
    return _transposed(method.quant_config, _packing.awq_codes, _packing.awq_zeros)


def _gptq(method: Any) -> Scheme:
    """vLLM has already refused a checkpoint with zero points or scattered groups."""
    return replace(_transposed(method.quant_config, _packing.gptq_codes, None), may_have_bias=True)


def _awq_or_gptq(method: Any) -> Scheme:
    config = method.quant_config
    if config.linear_quant_method != "gptq":
        return _awq(method)
    if not config.has_zp:
        return _gptq(method)
    v2 = config.full_config.get("checkpoint_format") == "gptq_v2"
    zeros = functools.partial(_packing.gptq_zeros, bits=config.weight_bits, v2=v2)
    return _transposed(config, _packing.gptq_codes, zeros)


#: By the exact class: a subclass may store or compute something else.
_SCHEMES: dict[str, Scheme | Callable[[Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": Scheme(),
    "Fp8MoEMethod": _fp8,
    "Fp8PerTensorOnlineMoEMethod": functools.partial(_online_fp8, "tensor"),
    "Fp8PerBlockOnlineMoEMethod": functools.partial(_online_fp8, "block"),
    "Fp8PtpcOnlineMoEMethod": functools.partial(_online_fp8, "channel"),
    "ModelOptFp8MoEMethod": Scheme("fp8", "tensor", unused=_INPUT_SCALE),
    "ModelOptMxFp8FusedMoE": _MXFP8,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "Mxfp4MoEMethod": functools.partial(_mxfp4, _MXFP4),
    "GptOssMxfp4MoEMethod": functools.partial(_mxfp4, _MXFP4),
    "PackedMxfp4MoEMethod": functools.partial(_mxfp4, _PACKED_MXFP4),
    "CompressedTensorsW8A8Fp8MoEMethod": functools.partial(_compressed_w8a8, "fp8"),
    "CompressedTensorsW8A8Int8MoEMethod": functools.partial(_compressed_w8a8, "int8"),
    "CompressedTensorsW8A8Mxfp8MoEMethod": _MXFP8,
    "CompressedTensorsW4A4Mxfp4MoEMethod": functools.partial(_mxfp4, _PACKED_MXFP4),
    "CompressedTensorsW4A8Mxfp4MoEMethod": functools.partial(_mxfp4, _PACKED_MXFP4),
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsW4A8Fp8MoEMethod": _compressed_integers,
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _awq_or_gptq,
}


def of(method: Any) -> Scheme:
    name = type(method).__name__
    if name not in _SCHEMES:
        raise Unsupported(f"the plugin does not load the weights of {name}")
    row = _SCHEMES[name]
    return row if isinstance(row, Scheme) else row(method)
