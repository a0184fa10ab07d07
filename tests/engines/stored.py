"""Experts as checkpoints store them, for the engines' own loaders."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import octomoe as om
from cases import random_weight

PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group | {"format": format}},
        "ignore": [],
    }


def compressed_tensors(type, strategy):
    number = {"num_bits": 8, "type": type, "symmetric": True}
    weights = {"strategy": strategy, "dynamic": False}
    inputs = {"strategy": "token", "dynamic": True}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
        inputs |= {"strategy": "group", "group_size": 128}
    return compressed(f"{type}-quantized", number | weights, number | inputs)


def _groups(type, bits, size, **more):
    number = {"num_bits": bits, "type": type, "symmetric": True, "dynamic": False}
    return number | {"strategy": "group", "group_size": size} | more


def _words(codes, bits, order=range(8)):
    """Packs the last axis. The code at `order[i]` of each word's takes its `i`th field."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., list(order)[: 32 // bits]]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _codes(weight, expert):
    """A byte for each of the matrix's codes, and their bits."""
    data = weight.data[expert]
    if weight.format == "uint8":
        return data, 8
    return torch.stack((data & 15, data >> 4), -1).flatten(1), 4


def _plain(scale_name="weight_scale", data_name="weight", input_scale=False):
    def store(weight, expert):
        yield data_name, weight.data[expert]
        if weight.scale is not None:
            yield scale_name, weight.scale[expert]
        if input_scale:
            yield "input_scale", torch.tensor(0.01)

    return store


def _pack_quantized(weight, expert):
    codes, bits = _codes(weight, expert)
    yield "weight_packed", _words(codes, bits)
    yield "weight_scale", weight.scale[expert]
    yield "weight_shape", torch.tensor(codes.shape)
    if weight.zero is not None:
        yield "weight_zero_point", _words(weight.zero[expert].T, bits).T


def _modelopt_nvfp4(weight, expert):
    yield from _plain(input_scale=True)(weight, expert)
    yield "weight_scale_2", weight.global_scale[expert]


def _compressed_nvfp4(input_scale):
    def store(weight, expert):
        yield from _plain(data_name="weight_packed")(weight, expert)
        yield "weight_global_scale", 1 / weight.global_scale[expert, None]
        if input_scale:
            yield "input_global_scale", torch.tensor([100.0])

    return store


def _awq(weight, expert):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    yield "qweight", _words(_codes(weight, expert)[0].T, 4, order)
    yield "scales", weight.scale[expert].T.half()
    yield "qzeros", _words(weight.zero[expert].T, 4, order)


def _gptq(weight, expert):
    codes, bits = _codes(weight, expert)
    scale = weight.scale[expert].T
    zeros = torch.full(scale.shape, 1 << bits - 1) if weight.zero is None else weight.zero[expert].T
    yield "qweight", _words(codes, bits).T
    yield "scales", scale.half()
    yield "qzeros", _words(zeros, bits) - _words(torch.ones_like(zeros), bits)


class Kind(NamedTuple):
    config: dict | None  #: The checkpoint's quantization_config.
    options: dict  #: For random_weight.
    store: Callable = _plain()  #: From a Weight and an expert to that matrix's named tensors.
    is_fast: bool = False  #: It has four-bit weights, and declares 8-bit activations.


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_BLOCK = _FP8 | {"weight_block_size": [128, 128]}
KINDS = {
    "bf16": Kind(None, {"format": "bf16"}),
    "fp8 block": Kind(_FP8_BLOCK, {}, _plain("weight_scale_inv")),
    "fp8 with biases": Kind(_FP8_BLOCK, {"bias": True}, _plain("weight_scale_inv")),
    "fp8 tensor": Kind(
        _FP8 | {"activation_scheme": "static"}, {"scales": "tensor"}, _plain(input_scale=True)
    ),
    "compressed fp8 channel": Kind(compressed_tensors("float", "channel"), {"scales": "channel"}),
    "compressed fp8 block": Kind(compressed_tensors("float", "block"), {}),
    "compressed int8": Kind(
        compressed_tensors("int", "channel"), {"format": "int8", "scales": "channel"}
    ),
}


def _integers(format, size, zero=None):
    return {"format": format, "scales": (1, size), "scale_dtype": torch.bfloat16, "zero": zero}


_MX = {"scale_dtype": "torch.uint8"}
_MXFP8 = {"scales": (1, 32), "scale_dtype": torch.uint8}
_GPTQ = {"quant_method": "gptq", "group_size": 128, "desc_act": False, "sym": True}
_MODELOPT = {"quant_method": "modelopt", "ignore": []}
_NVFP4 = _groups("float", 4, 16, strategy="tensor_group", scale_dtype="torch.float8_e4m3fn")
_FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
MORE_KINDS = {
    "mxfp4": Kind({"quant_method": "mxfp4"}, {"format": "mxfp4"}),
    "compressed mxfp4": Kind(
        compressed("mxfp4-pack-quantized", _groups("float", 4, 32, **_MX)),
        {"format": "mxfp4"},
        _plain(data_name="weight_packed"),
    ),
    "compressed int4": Kind(
        compressed("pack-quantized", _groups("int", 4, 32)), _integers("int4", 32), _pack_quantized
    ),
    "compressed int4 with zero points": Kind(
        compressed("pack-quantized", _groups("int", 4, 128, symmetric=False)),
        _integers("int4", 128, "bytes"),
        _pack_quantized,
    ),
    "compressed w8a16": Kind(
        compressed("pack-quantized", _groups("int", 8, 128)),
        _integers("uint8", 128),
        _pack_quantized,
    ),
    "compressed mxfp8": Kind(
        compressed(
            "mxfp8-quantized",
            _groups("float", 8, 32, **_MX),
            _groups("float", 8, 32, **_MX, dynamic=True),
        ),
        _MXFP8,
    ),
    "awq": Kind(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        _integers("int4", 128, "bytes"),
        _awq,
    ),
    "gptq": Kind(_GPTQ | {"bits": 4}, _integers("int4", 128), _gptq),
    "gptq 8-bit": Kind(_GPTQ | {"bits": 8}, _integers("uint8", 128), _gptq),
    "gptq with zero points": Kind(
        _GPTQ | {"bits": 4, "sym": False}, _integers("int4", 128, "bytes"), _gptq
    ),
    "modelopt fp8": Kind(
        _MODELOPT | {"quant_algo": "FP8"}, {"scales": "tensor"}, _plain(input_scale=True)
    ),
    "modelopt mxfp8": Kind(_MODELOPT | {"quant_algo": "MXFP8"}, _MXFP8),
    **{
        f"modelopt {algorithm.lower()}": Kind(
            _MODELOPT | {"quant_algo": algorithm, "group_size": 16},
            {"format": "nvfp4"},
            _modelopt_nvfp4,
        )
        for algorithm in ("NVFP4", "W4A16_NVFP4")
    },
    "compressed nvfp4": Kind(
        compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
        {"format": "nvfp4"},
        _compressed_nvfp4(input_scale=True),
    ),
    "compressed nvfp4a16": Kind(
        compressed("nvfp4-pack-quantized", _NVFP4),
        {"format": "nvfp4"},
        _compressed_nvfp4(input_scale=False),
    ),
    "compressed w4afp8": Kind(
        compressed("pack-quantized", _groups("int", 4, 128), _FP8_TOKENS),
        _integers("int4", 128),
        _pack_quantized,
        is_fast=True,
    ),
    "compressed mxfp4 with fp8 activations": Kind(
        compressed(
            "mxfp4-pack-quantized",
            _groups("float", 4, 32, **_MX),
            _groups("float", 8, 32, **_MX, dynamic=True),
        ),
        {"format": "mxfp4"},
        _plain(data_name="weight_packed"),
        is_fast=True,
    ),
}
ALL_KINDS = KINDS | MORE_KINDS


def random_experts(kind, experts=4, hidden=256, intermediate=256, **options):
    """Gate and up have scales of their own, so that an engine would requantise them."""
    gate, up, down = (
        random_weight(experts, rows, cols, "cpu", **ALL_KINDS[kind].options)
        for rows, cols in ((intermediate, hidden), (intermediate, hidden), (hidden, intermediate))
    )
    return om.Experts(up if options.get("layout") == "ungated" else (gate, up), down, **options)


def gate_and_up(experts):
    return experts.gate_up if isinstance(experts.gate_up, tuple) else (experts.gate_up,) * 2


def tensors_of(kind, experts):
    """Each with its expert, its projection and the last part of its name."""
    weights = dict(zip(PROJECTIONS, (*gate_and_up(experts), experts.down), strict=True))
    if experts.layout == "ungated":  # Engines load the one matrix in gate's place.
        del weights["up_proj"]
    for projection, weight in weights.items():
        for expert in range(len(weight.data)):
            for name, tensor in ALL_KINDS[kind].store(weight, expert):
                yield expert, projection, name, tensor
            if weight.bias is not None:
                yield expert, projection, "bias", weight.bias[expert]


def assert_as_stored(layer, experts):
    stacked = torch.cat([half.data for half in experts.gate_up], 1)
    for held, stored in ((layer.w13_weight, stacked), (layer.w2_weight, experts.down.data)):
        assert torch.equal(held.cpu().view(torch.uint8), stored.view(torch.uint8))


def assert_nvfp4(held, experts):
    """compressed-tensors' global scales have been through two reciprocals."""
    gate, up = experts.gate_up
    assert (gate.global_scale != up.global_scale).all()
    stored = torch.cat([gate.dequantize(), up.dequantize()], 1), experts.down.dequantize()
    for weight, values in zip((held.gate_up, held.down), stored, strict=True):
        assert weight.format == "nvfp4"
        torch.testing.assert_close(weight.dequantize().cpu(), values, rtol=2**-21, atol=0)
