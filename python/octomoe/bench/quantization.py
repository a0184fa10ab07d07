"""The `quantization_config` of a checkpoint whose routed experts are like the benchmark's."""

from typing import Any

from octomoe.bench.shapes import GROUP, Shape

#: compressed-tensors' name for each four-bit format, and its description of the weights.
_FOUR_BIT: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"type": "int", "strategy": "group", "group_size": GROUP}),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {
            "type": "float",
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "torch.float8_e4m3fn",
        },
    ),
}


def four_bit(format: str) -> dict[str, Any]:
    """With 16-bit activations, and nothing but the routed experts quantised."""
    if format not in _FOUR_BIT:
        raise ValueError(
            f"format is {format!r}, but with --engine must be one of {', '.join(_FOUR_BIT)}."
        )
    name, weights = _FOUR_BIT[format]
    return _compressed(name, {"num_bits": 4} | weights, None)


def of_layer(shape: Shape) -> dict[str, Any] | None:
    format = shape.format
    if format == "bf16":
        return None
    if format == "mxfp4":
        return {"quant_method": "gpt_oss_mxfp4" if shape.gpt_oss else "mxfp4"}
    if format in _FOUR_BIT:
        return four_bit(format)
    if format in ("fp8", "int8") and shape.scales == "channel":
        number = {"num_bits": 8, "type": "float" if format == "fp8" else "int"}
        weights, inputs = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
        return _compressed(f"{number['type']}-quantized", number | weights, number | inputs)
    if format == "fp8":
        block = {"weight_block_size": [128, 128]} if shape.scales == "block" else {}
        return {"quant_method": "fp8", "activation_scheme": "dynamic", **block}
    raise ValueError(f"vLLM reads no {format} weights with a scale for each {shape.scales}")


def _compressed(
    format: str, weights: dict[str, Any], inputs: dict[str, Any] | None
) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"experts": group},
        "ignore": [r"re:(?!.*\.experts\b)"],
    }
