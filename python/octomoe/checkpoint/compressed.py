"""Writing experts as compressed-tensors has them: a linear layer for each matrix of each."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from octomoe._packing import unpacked
from octomoe.checkpoint.schemes.parts import E8M0
from octomoe.weight import FOUR_BIT, Weight

#: The families whose matrices transformers knows by numbers.
_NUMBERED = (
    "deepseek_v4",
    "kimi_linear",
    "lfm2_moe",
    "minimax",
    "minimax_m2",
    "minimax_m3_vl",
    "mistral_large4",
    "mixtral",
)
_NUMBERS = {"gate": "w1", "up": "w3", "down": "w2"}

EVERY_EXPERT = r"re:.*\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$"
#: Engines have names of their own for routers and attention, so this names none.
_ALL_BUT_EXPERTS = r"re:(?!.*\.experts(\.|$))"


def projection(family: str, part: str) -> str:
    """The linear layer's name for "gate", "up" or "down"."""
    return _NUMBERS[part] if family in _NUMBERED else f"{part}_proj"


def tensors(weight: Weight, expert: int = 0) -> Iterator[tuple[str, Tensor]]:
    """One expert's matrix, under the names that a linear layer has for them."""
    _, rows, cols = weight.shape
    data = weight.data[expert]
    if weight.bias is not None:
        yield "bias", weight.bias[expert]
    if weight.scale is None:
        yield "weight", data
        return
    scale = _in_grid(weight, weight.scale[expert])
    if weight.format in ("mxfp4", "nvfp4"):
        yield "weight_packed", data
        yield "weight_scale", scale.view(torch.uint8) if scale.dtype in E8M0 else scale
        if weight.global_scale is not None:
            yield "weight_global_scale", 1 / weight.global_scale[expert].reshape(1)
        return
    if scale.dtype in E8M0:
        scale = scale.view(torch.float8_e8m0fnu).float()
    yield "weight_scale", scale
    if weight.format == "fp8":
        yield "weight", data
        return
    if weight.format == "int8":  # Flipping the top bit adds the packed format's zero point, 128.
        data = data.view(torch.uint8) ^ 0x80
    yield "weight_packed", _words(data)
    yield "weight_shape", torch.tensor([rows, cols], device="cpu")
    if weight.zero is not None:
        zero = weight.zero[expert]
        if weight.zero.shape != weight.scale.shape:
            zero = unpacked(zero.T, 4).T
        zero = _in_grid(weight, zero).T
        yield "weight_zero_point", _words(_nibbles(zero) if weight.format == "int4" else zero).T


def _in_grid(weight: Weight, grid: Tensor) -> Tensor:
    """Scales or zero points. Only FP8 may have one for several rows."""
    rows = weight.shape[1]
    if weight.block is None:
        return grid.reshape(-1, 1).expand(rows, 1)
    if weight.format == "fp8" or weight.block[0] == 1:
        return grid
    return grid.repeat_interleave(weight.block[0], 0)[:rows]


def _nibbles(codes: Tensor) -> Tensor:
    if codes.max() > 15:
        raise ValueError("it has zero points above 15, which compressed-tensors cannot hold.")
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _words(data: Tensor) -> Tensor:
    if data.shape[1] % 4:
        data = torch.nn.functional.pad(data, (0, -data.shape[1] % 4))
    return data.reshape(-1).view(torch.int32).view(len(data), -1)


def scheme(weight: Weight) -> dict[str, Any]:
    """A config group without its targets. Engines run FP8 experts only with FP8 activations."""
    is_float = weight.format in ("fp8", "mxfp4", "nvfp4")
    arguments: dict[str, Any] = {
        "num_bits": 4 if weight.format in FOUR_BIT else 8,
        "type": "float" if is_float else "int",
        "symmetric": weight.zero is None,
        "dynamic": False,
        "strategy": "channel",
    }
    if weight.block and weight.format == "fp8" and weight.block[0] > 1:
        arguments |= {"strategy": "block", "block_structure": [*weight.block]}
    elif weight.block:
        strategy = "tensor_group" if weight.format == "nvfp4" else "group"
        arguments |= {"strategy": strategy, "group_size": weight.block[1]}
    inputs, format = None, "pack-quantized"
    if weight.format == "fp8":
        inputs = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
        inputs["strategy"], format = "group" if weight.block else "token", "float-quantized"
        if weight.block:
            inputs["group_size"] = weight.block[1]
    elif is_float:
        format = f"{weight.format}-pack-quantized"
        is_mx = weight.format == "mxfp4"
        arguments["scale_dtype"] = "torch.uint8" if is_mx else "torch.float8_e4m3fn"
    return {"weights": arguments, "input_activations": inputs, "format": format}


def description(schemes: Mapping[str, dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    """The `quantization_config`, from each target's scheme and the experts that have none."""
    groups: dict[str, dict[str, Any]] = {}
    for target, own in schemes.items():
        groups.setdefault(json.dumps(own), {"targets": []} | own)["targets"].append(target)
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{n}": group for n, group in enumerate(groups.values())},
        "ignore": ["lm_head", _ALL_BUT_EXPERTS, *ignored],
    }
