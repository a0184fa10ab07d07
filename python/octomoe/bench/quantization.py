"""The `quantization_config` of a checkpoint whose routed experts are like the benchmark's."""

from typing import Any

import torch

from octomoe.bench.shapes import GROUP, Shape
from octomoe.checkpoint import compressed
from octomoe.weight import FOUR_BIT, quantize


def four_bit(format: str) -> dict[str, Any]:
    """With 16-bit activations, and nothing but the routed experts quantised."""
    if format not in FOUR_BIT:
        raise ValueError(
            f"format is {format!r}, but with --engine must be one of {', '.join(FOUR_BIT)}."
        )
    sample = torch.zeros(1, 1, GROUP, device="cpu")
    weight = quantize(sample, format, group_size=GROUP if format == "int4" else None)
    return _compressed(**compressed.scheme(weight))


def of_layer(shape: Shape) -> dict[str, Any] | None:
    format = shape.format
    if format == "bf16":
        return None
    if format == "mxfp4":
        return {"quant_method": "gpt_oss_mxfp4" if shape.gpt_oss else "mxfp4"}
    if format in FOUR_BIT:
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
    format: str, weights: dict[str, Any], input_activations: dict[str, Any] | None
) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": input_activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"experts": group},
        "ignore": [r"re:(?!.*\.experts\b)"],
    }
