"""A checkpoint's own layers, for the benchmark."""

import copy
import functools
import statistics
from pathlib import PurePath

import torch

import octomoe as om
from octomoe.bench import data, floor, measure
from octomoe.bench.results import Cell, Timing
from octomoe.bench.shapes import Shape
from octomoe.bench.timing import microseconds_per_call
from octomoe.checkpoint.config import read_config
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.scheme import read_scheme

#: A smaller layer is copied, so that no call finds its weights in a cache.
_COLD_BYTES = 1 << 30


def shape_of(files: Files) -> Shape:
    """From config.json alone."""
    config = read_config(files)
    scheme = read_scheme(config.quantization)
    sizes = (
        config.experts,
        config.experts,
        config.router.top_k,
        config.hidden,
        config.intermediate,
    )
    name = PurePath(files.name).name or files.name
    return Shape(name, *sizes, scheme.scales, scheme.format, config.is_gpt_oss)


def _reference(
    layer: om.Layer, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    result = om.reference(layer.experts, x, ids, weights, weight_on=layer.weight_on)
    if layer.shared is not None:
        result += om.reference(
            layer.shared, x, torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
        )
    return result


def measure_layer(layer: om.Layer, shape: Shape, tokens: int) -> Cell:
    """The whole layer on Gaussian tokens, with its router and its shared expert."""
    device = layer.router_weight.device
    all_bytes = sum(tensor.nbytes for tensor in layer.buffers())
    copies = [
        layer,
        *(copy.deepcopy(layer) for _ in range(min(measure.COPIES - 1, _COLD_BYTES // all_bytes))),
    ]
    vocabulary = 1 if layer.token_experts is None else len(layer.token_experts)
    calls, sizes, operations = [], [], []
    shared = 0.0 if layer.shared is None else layer.shared.down.shape[2] / shape.intermediate
    always_read = sum(
        tensor.nbytes
        for name, tensor in layer.named_buffers()
        if name.startswith(("shared", "router"))
    )
    for call, batch in enumerate(measure.random_batches(shape, tokens, device, "uniform")):
        input_ids = torch.randint(vocabulary, (tokens,), device=device)
        routed = data.Inputs(batch.x, *layer.route(batch.x, input_ids), batch.logits)
        calls.append(functools.partial(copies[call % len(copies)], batch.x, input_ids))
        sizes.append(floor.touched_bytes(shape, routed) + always_read)
        operations.append(floor.operations(shape, routed) * (1 + shared / shape.top_k))

    expected = _reference(layer, *(tensor[: measure.CHECKED_TOKENS] for tensor in routed[:3]))
    error = measure.relative_error(calls[-1]()[: measure.CHECKED_TOKENS], expected)
    plan, limits = layer.experts.explain(tokens, shape.top_k), floor.Floor(device)
    return Cell(
        shape=shape,
        tokens=tokens,
        routing="model",
        from_logits=True,
        precision=plan.precision,
        touched_bytes=statistics.fmean(sizes),
        operations=statistics.fmean(operations),
        read_us=limits.read_us(sizes),
        arithmetic_us=limits.arithmetic_us(shape, plan.precision, statistics.fmean(operations)),
        ours=Timing(plan.kernel, microseconds_per_call(calls, device), error),
        peers=[],
    )
