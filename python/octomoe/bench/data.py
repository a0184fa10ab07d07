"""Gaussian weights and tokens with unit-variance pre-activations, and their routing."""

import dataclasses
from typing import Any, NamedTuple

import torch

import octomoe as om
from octomoe._nests import map_tensors, named_tensors
from octomoe.bench.shapes import EIGHT_BIT, GROUP, Shape

#: Weights are drawn this many at a time, so that their unquantised form never exists whole.
_DRAW = 1 << 26

ROUTINGS = ("uniform", "zipf", "hot")


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    logits: torch.Tensor  #: Which gave the ids and weights.


def _quantize(shape: Shape, values: torch.Tensor) -> om.Weight:
    if shape.format == "int4":
        return om.quantize(values, "int4", (1, GROUP), scale_dtype=torch.bfloat16, search=False)
    if shape.format not in EIGHT_BIT or shape.scales == "block":
        return om.quantize(values, shape.format, search=False)
    if shape.scales == "channel":
        return om.quantize(values, shape.format, None)
    whole = om.quantize(values, shape.format, (values.shape[1], values.shape[2]))
    assert whole.scale is not None
    return om.Weight(whole.data, whole.scale.flatten(), format=shape.format)


def random_weight(shape: Shape, rows: int, cols: int, device: torch.device) -> om.Weight:
    held, step = shape.local_experts, max(1, _DRAW // (rows * cols))
    tensors: dict[str, Any] = {}
    for first in range(0, held, step):
        values = torch.empty(min(step, held - first), rows, cols, device=device)
        part = _quantize(shape, values.normal_(std=cols**-0.5))
        for path, tensor in named_tensors(part, ""):
            name = path.removeprefix("_")
            if first == 0:
                tensors[name] = tensor.new_empty(held, *tensor.shape[1:])
            tensors[name][first : first + step] = tensor
    if shape.gpt_oss:
        tensors["bias"] = torch.randn(held, rows, dtype=torch.bfloat16, device=device) / 8
    return dataclasses.replace(part, **tensors)


def random_experts(shape: Shape, device: torch.device, precision: str = "auto") -> om.Experts:
    return om.Experts(
        random_weight(shape, 2 * shape.intermediate, shape.hidden, device),
        random_weight(shape, shape.hidden, shape.intermediate, device),
        layout="interleaved" if shape.gpt_oss else "gate_up",
        activation=om.Activation("silu", alpha=1.702, beta=1, limit=7) if shape.gpt_oss else "silu",
        precision=precision,
        num_experts=shape.experts,
    )


def stacked_weights(experts: om.Experts) -> tuple[om.Weight, om.Weight]:
    assert isinstance(experts.gate_up, om.Weight)
    return experts.gate_up, experts.down


def copy_experts(experts: om.Experts, device: torch.device) -> om.Experts:
    return map_tensors(experts, lambda tensor: tensor.to(device, copy=True))


def random_logits(shape: Shape, tokens: int, device: torch.device, routing: str) -> torch.Tensor:
    """Every rank has the same skew, so that skew changes no rank's share of the slots.

    With `"zipf"`, a rank's nth expert is drawn in proportion to 1 / n. With `"hot"`, its first
    expert gets every token.
    """
    logits = torch.randn(tokens, shape.experts, device=device)
    place = torch.arange(shape.experts, device=device) % shape.local_experts
    if routing == "zipf":
        # The top k of logarithms plus Gumbel noise are a draw without replacement.
        return -logits.exponential_().log() - place.log1p()
    return logits + 16 * (place == 0) if routing == "hot" else logits


def random_inputs(
    shape: Shape, tokens: int, device: torch.device, routing: str = "uniform"
) -> Inputs:
    x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
    logits = random_logits(shape, tokens, device, routing)
    return Inputs(x, *om.Router(shape.top_k)(logits), logits)
