"""Experts as checkpoints store them, for the engines' own loaders."""

from typing import NamedTuple

import torch

import octomoe as om
from cases import random_weight

PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def compressed_tensors(type, strategy):
    number = {"num_bits": 8, "type": type, "symmetric": True}
    weights = {"strategy": strategy, "dynamic": False}
    inputs = {"strategy": "token", "dynamic": True}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
        inputs |= {"strategy": "group", "group_size": 128}
    group = {
        "targets": ["Linear"],
        "weights": number | weights,
        "input_activations": number | inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{type}-quantized",
        "config_groups": {"group_0": group},
        "ignore": [],
    }


class Kind(NamedTuple):
    config: dict | None  #: The checkpoint's quantization_config.
    options: dict  #: For random_weight.
    scale_name: str = "weight_scale"


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
KINDS = {
    "bf16": Kind(None, {"format": "bf16"}),
    "fp8 block": Kind(_FP8 | {"weight_block_size": [128, 128]}, {}, "weight_scale_inv"),
    "fp8 with biases": Kind(
        _FP8 | {"weight_block_size": [128, 128]}, {"bias": True}, "weight_scale_inv"
    ),
    "fp8 tensor": Kind(_FP8 | {"activation_scheme": "static"}, {"scales": "tensor"}),
    "compressed fp8 channel": Kind(compressed_tensors("float", "channel"), {"scales": "channel"}),
    "compressed fp8 block": Kind(compressed_tensors("float", "block"), {}),
    "compressed int8": Kind(
        compressed_tensors("int", "channel"), {"format": "int8", "scales": "channel"}
    ),
}


def random_experts(kind, experts=4, hidden=256, intermediate=256, **options):
    """Gate and up have scales of their own, so that an engine would requantise them."""
    gate, up, down = (
        random_weight(experts, rows, cols, "cpu", **KINDS[kind].options)
        for rows, cols in ((intermediate, hidden), (intermediate, hidden), (hidden, intermediate))
    )
    return om.Experts((gate, up), down, **options)


def tensors_of(kind, experts):
    """Each with its expert, its projection and the last part of its name."""
    config, _, scale_name = KINDS[kind]
    for projection, weight in zip(PROJECTIONS, (*experts.gate_up, experts.down), strict=True):
        for expert, data in enumerate(weight.data):
            yield expert, projection, "weight", data
            if weight.scale is not None:
                yield expert, projection, scale_name, weight.scale[expert]
            if weight.bias is not None:
                yield expert, projection, "bias", weight.bias[expert]
            if config and config.get("activation_scheme") == "static":
                yield expert, projection, "input_scale", torch.tensor(0.01)


def assert_as_stored(layer, experts):
    stacked = torch.cat([half.data for half in experts.gate_up], 1)
    for held, stored in ((layer.w13_weight, stacked), (layer.w2_weight, experts.down.data)):
        assert torch.equal(held.cpu().view(torch.uint8), stored.view(torch.uint8))
