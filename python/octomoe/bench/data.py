"""Gaussian weights and tokens with unit-variance pre-activations, and their routing."""

import dataclasses
from typing import NamedTuple

import torch

import octomoe as om
from octomoe.bench.shapes import Shape

#: Weights are drawn this many at a time, so that their unquantised form never exists whole.
_DRAW = 1 << 26


ROUTINGS = ("uniform", "zipf", "hot")


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    logits: torch.Tensor  #: Which gave the ids and weights.


def random_weight(shape: Shape, rows: int, cols: int, device: torch.device) -> om.Weight:
    block = (128, 128) if shape.scales == "block" else None
    data = torch.empty(shape.local_experts, rows, cols, dtype=torch.float8_e4m3fn, device=device)
    scales = []
    for part in data.split(max(1, _DRAW // (rows * cols))):
        values = torch.empty(part.shape, device=device).normal_(std=cols**-0.5)
        if shape.scales == "tensor":
            scale = values.abs().amax(dim=(1, 2)) / torch.finfo(data.dtype).max
            part.copy_(values.div_(scale[:, None, None]))
        else:
            weight = om.quantize(values, block=block)
            assert weight.scale is not None
            scale = weight.scale
            part.copy_(weight.data)
        scales.append(scale)
    return om.Weight(data, torch.cat(scales), block=block)


def random_experts(shape: Shape, device: torch.device, precision: str = "auto") -> om.Experts:
    return om.Experts(
        random_weight(shape, 2 * shape.intermediate, shape.hidden, device),
        random_weight(shape, shape.hidden, shape.intermediate, device),
        precision=precision,
        num_experts=shape.experts,
    )


def stacked_weights(experts: om.Experts) -> tuple[om.Weight, om.Weight]:
    assert isinstance(experts.gate_up, om.Weight)
    return experts.gate_up, experts.down


def copy_experts(experts: om.Experts, device: torch.device) -> om.Experts:
    def copy(weight: om.Weight) -> om.Weight:
        assert weight.scale is not None
        data, scale = weight.data.to(device, copy=True), weight.scale.to(device, copy=True)
        return dataclasses.replace(weight, data=data, scale=scale)

    gate_up, down = map(copy, stacked_weights(experts))
    return dataclasses.replace(experts, gate_up=gate_up, down=down)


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
