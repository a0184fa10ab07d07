"""Whole MoE blocks: a router's matrix and rule, a shape's experts, and a shared one like them."""

import dataclasses
from typing import Any

import torch

import octomoe as om
from octomoe.bench import data, models
from octomoe.bench.floor import Floor
from octomoe.bench.results import Cell
from octomoe.bench.shapes import Shape

DEFAULT_SHAPES = ("deepseek-tp8", "qwen3.5-35b", "glm5-tp8")
DEFAULT_TOKENS = (1, 2, 4, 8, 16)

_DEEPSEEK = {"score": "sigmoid", "scale": 2.5, "groups": 8, "top_groups": 4}

#: These routers have a selection bias. The others take a softmax, and gate their shared expert.
_BIASED: dict[str, dict[str, Any]] = {
    "deepseek-tp8": _DEEPSEEK,
    "deepseek-ep8": _DEEPSEEK,
    "glm5-tp8": {"score": "sigmoid", "scale": 2.5},
}


class BlockBench:
    def __init__(self, shape: Shape, device: torch.device, *, precision: str) -> None:
        torch.manual_seed(0)
        rows = torch.randn(shape.experts + 1, shape.hidden, device=device) / shape.hidden**0.5
        rule = _BIASED.get(shape.name)
        bias = None if rule is None else torch.randn(shape.experts, device=device) / 1024
        alone = dataclasses.replace(shape, experts=1, local_experts=1, top_k=1)
        self._shape = shape
        self._layer = om.Layer(
            rows[1:].bfloat16(),
            om.Router(shape.top_k, bias=bias, **rule or {}),
            data.random_experts(shape, device, precision),
            shared=data.random_experts(alone, device, precision),
            shared_gate=rows[0].bfloat16() if rule is None else None,
        )

    def measure(self, tokens: int, limits: Floor) -> Cell:
        cell = models.measure_layer(self._layer, self._shape.name, tokens, limits)
        return dataclasses.replace(cell, shape=self._shape)
