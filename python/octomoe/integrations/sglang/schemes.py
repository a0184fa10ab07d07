"""What each of SGLang's quantisation methods stores, and under which names."""

from dataclasses import dataclass, replace
from typing import Any

from octomoe.integrations._plugins import Unsupported, check_nvfp4, leave_if

_MX_BLOCK = (1, 32)
_INTEGERS = {4: "int4", 8: "uint8"}


@dataclass(frozen=True)
class Scheme:
    """The names of parameters follow `w13_` and `w2_`."""

    format: str | None = None
    precision: str = "a16"
    block: tuple[int, int] | None = None
    data: str = "weight"
    scale: str | None = "weight_scale"
    zero: str | None = None
    global_scale: str | None = None
    packing: str | None = None  #: Whose integer codes they are.
    is_online: bool = False  #: The checkpoint is unquantised.

    def __str__(self) -> str:
        if self.format is None:
            return "unquantised weights"
        fast = ", and 8-bit activations where they are faster" * (self.precision == "fast")
        return f"{self.format} weights{', quantised while loading' * self.is_online}{fast}"


def scheme_of(layer: Any) -> Scheme:
    """From the method that SGLang chose for the layer."""
    method = layer.quant_method if layer.scheme is None else layer.scheme
    config = getattr(method, "quant_config", None)
    match name := type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return Scheme(scale=None)
        case "Fp8MoEMethod":
            return _fp8(config)
        case "Mxfp4FlashinferCutlassMoEMethod" | "Mxfp4MarlinMoEMethod":
            return _fp8(method._fp8.quant_config)
        case "ModelOptFp8MoEMethod" if method.quant_config.is_checkpoint_fp8_serialized:
            return Scheme("fp8", "auto")
        case "CompressedTensorsW8A8Fp8MoE":
            return Scheme("fp8", "auto", _pair(method.weight_block_size))
        case "W8A8FP8MoEMethod":
            return Scheme("fp8", "auto")
        case "W8A8Int8MoEMethod":
            return Scheme("int8", "auto")
        case "Mxfp4MoEMethod":
            return _mxfp4(layer, "weight")
        case "CompressedTensorsW4A16Mxfp4MoE":
            return _mxfp4(layer, "weight_packed")
        case "ModelOptNvFp4FusedMoEMethod" if method.quant_config.is_checkpoint_nvfp4_serialized:
            return _nvfp4(layer, method.quant_config.group_size, "weight", "weight_scale_2")
        case "CompressedTensorsW4A16Nvfp4MoE":  # Before Blackwell, it has W4A4 checkpoints too.
            return _nvfp4(layer, method.group_size, "weight_packed", "weight_global_scale")
        case "W4AFp8MoEMethod":
            block = (1, method.quant_config.group_size)
            return Scheme("int4", "fast", block, scale="weight_scale_inv", packing="w4afp8")
        case "CompressedTensorsW4AFP8MoE":
            weights = method.weight_quant
            scheme = _compressed_integers(method, weights.actorder, weights.symmetric)
            return replace(scheme, precision="fast")
        case "CompressedTensorsWNA16MoE" | "CompressedTensorsWNA16TritonMoE":
            return _compressed_integers(method, method.actorder, method.sym)
        case "AWQMoEScheme" | "GPTQMarlinMoEScheme" | "MoeWNA16Method":
            return _awq_or_gptq(method.quant_config)
    raise Unsupported(f"the plugin does not read the weights of {name}")


def _pair(block: list[int] | None) -> tuple[int, int] | None:
    return None if block is None else (block[0], block[1])


def _fp8(config: Any) -> Scheme:
    if config.is_fp4_experts:
        return Scheme("mxfp4", "fast", _MX_BLOCK, scale="weight_scale_inv")
    block = _pair(config.weight_block_size)
    scale = "weight_scale_inv" if block else "weight_scale"
    is_online = not config.is_checkpoint_fp8_serialized
    return Scheme("fp8", "auto", block, scale=scale, is_online=is_online)


def _mxfp4(layer: Any, data: str) -> Scheme:
    """SGLang's methods for it do not keep the activations that compressed-tensors declares."""
    config = layer.quant_config
    is_compressed = config.get_name() == "compressed_tensors"
    declared = config._get_moe_scheme_dict(layer, layer.layer_name) if is_compressed else {}
    precision = "a16" if declared.get("input_activations") is None else "fast"
    return Scheme("mxfp4", precision, _MX_BLOCK, data=data)


def _nvfp4(layer: Any, group_size: int, data: str, global_scale: str) -> Scheme:
    check_nvfp4(group_size, layer.intermediate_size_per_partition)
    return Scheme("nvfp4", block=(1, group_size), data=data, global_scale=global_scale)


def _integers(packing: str, bits: int, group_size: int, is_reordered: bool) -> Scheme:
    leave_if(bits not in _INTEGERS, f"the weights have {bits} bits, not 4 or 8")
    leave_if(is_reordered, "the weights' columns are grouped in activation order")
    block = (1, group_size) if group_size > 0 else None
    return Scheme(_INTEGERS[bits], block=block, packing=packing)


def _compressed_integers(method: Any, order: str | None, is_symmetric: bool) -> Scheme:
    scheme = _integers("compressed-tensors", method.num_bits, method.group_size, order == "group")
    return replace(scheme, data="weight_packed", zero=None if is_symmetric else "weight_zero_point")


def _awq_or_gptq(config: Any) -> Scheme:
    declared = config.full_config
    packing = "awq" if "zero_point" in declared else "gptq"
    is_reordered = declared.get("desc_act") and config.group_size > 0
    has_zeros = packing == "awq" or not declared["sym"]
    if declared.get("checkpoint_format") == "gptq_v2":
        packing = "gptq_v2"
    scheme = _integers(packing, config.weight_bits, config.group_size, is_reordered)
    return replace(scheme, data="qweight", scale="scales", zero="qzeros" if has_zeros else None)
