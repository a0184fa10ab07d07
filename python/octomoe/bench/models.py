"""A checkpoint's own layers, for the benchmark."""

import copy
import dataclasses
import functools
import statistics
from pathlib import PurePath
from typing import Any

import torch

import octomoe as om
from octomoe._nests import map_tensors, named_tensors
from octomoe.bench import floor, measure
from octomoe.bench.results import Cell, Timing
from octomoe.bench.shapes import GROUP, Shape
from octomoe.bench.timing import microseconds_per_call
from octomoe.checkpoint import cutting
from octomoe.checkpoint.config import read_sizes
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.storage import Storage
from octomoe.hybrid import slices

#: A smaller layer is copied, so that no call finds its weights in a cache.
_COLD_BYTES = 1 << 30
#: What a format costs is measured over this many tokens, so that it takes in many experts.
_COMPARED_TOKENS = 64


def shape_of(files: Files, format: str | None = None) -> Shape:
    """The routed experts, from the configuration alone. `format` replaces the model's own."""
    sizes, family = read_sizes(files)
    try:
        own, scales = Storage(files).declared()
    except ValueError as error:
        if format is None:
            raise ValueError(f"{error} With --format, another is timed in its place.") from None
        own, scales = format, "block"
    # The benchmark's random experts always have a gate.
    name = name_of(files) + ("" if family.gated else " (with a gate)")
    return Shape(name, sizes.experts, *sizes, scales, format or own, gpt_oss=family.interleaved)


def name_of(files: Files) -> str:
    return PurePath(files.name).name or files.name


def in_format(experts: om.Experts, format: str) -> om.Experts:
    """Rounded to nearest, one expert at a time, with the blocks that the benchmark uses."""
    options: dict[str, Any] = {}
    if format == "int4":
        options = {"block": (1, GROUP), "scale_dtype": torch.bfloat16}
    first = experts.gate_up if isinstance(experts.gate_up, tuple) else (experts.gate_up,)
    weights = (*first, experts.down)

    def read(expert: int) -> tuple[om.Weight, ...]:
        return tuple(
            dataclasses.replace(om.quantize(one.dequantize(), format, **options), bias=one.bias)
            for one in map_tensors(weights, lambda tensor: tensor[expert : expert + 1])
        )

    allocate = slices.allocating_on(experts.down.data.device)
    names = ("gate", "up", "down")[-len(weights) :]
    *new, down = cutting.stack(read, range(len(experts.down.data)), allocate, names)
    gate_up = (new[0], new[1]) if len(new) == 2 else new[0]
    return dataclasses.replace(experts, gate_up=gate_up, down=down, precision="auto")


def difference(layer: om.Layer, original: om.Experts) -> float:
    """The relative error of the layer's routed experts against those that they were made from."""
    torch.manual_seed(0)
    device, hidden = layer.router_weight.device, original.down.shape[1]
    x = torch.randn(_COMPARED_TOKENS, hidden, dtype=torch.bfloat16, device=device)
    logits = torch.randn(_COMPARED_TOKENS, len(original.down.data), device=device)
    routing = om.Router(layer.router.top_k)(logits)
    expected = dataclasses.replace(original, precision="a16")(x, *routing)
    return measure.relative_error(layer.experts(x, *routing), expected)


def _reference(
    experts: om.Experts, x: torch.Tensor, *routing: torch.Tensor, **options: Any
) -> torch.Tensor:
    return om.reference(experts, x, *routing, **options).to(x.device, torch.float32)


def _weights(experts: om.Experts | None) -> int:
    """The number in one expert."""
    if experts is None:
        return 0
    _, hidden, intermediate = experts.down.shape
    return (2 if experts.layout == "ungated" else 3) * hidden * intermediate


def _cold_copies(layer: om.Layer, calls: int, all_bytes: int, always_read: int) -> list[om.Layer]:
    """Every call reads the router and the shared expert, so those need the most copies."""
    count = min(measure.COPIES - 1, _COLD_BYTES // all_bytes)
    copies = [layer, *(copy.deepcopy(layer) for _ in range(count))]
    for index in range(min(calls - len(copies), _COLD_BYTES // always_read)):
        routed = {id(tensor): tensor for _, tensor in named_tensors(copies[index].experts, "")}
        copies.append(copy.deepcopy(copies[index], routed))
    return copies


def measure_layer(layer: om.Layer, name: str, tokens: int, limits: floor.Floor) -> Cell:
    """The whole layer on Gaussian tokens, with its router and its shared expert."""
    experts, top_k = layer.experts, layer.router.top_k
    device, hidden = layer.router_weight.device, layer.router_weight.shape[1]
    held, rows, cols = experts.down.shape
    kind = (_scales(experts.down), str(experts.down.format), experts.down.bias is not None)
    shape = Shape(name, held, held, top_k, rows, cols, *kind)
    all_bytes = sum(tensor.nbytes for tensor in layer.buffers())
    expert_bytes = slices.expert_bytes(experts)
    table = layer.token_experts
    always_read = all_bytes - held * expert_bytes - (0 if table is None else table.nbytes)
    always_used = _weights(layer.shared) + (2 * layer.latent.up.numel() if layer.latent else 0)

    count = measure.calls_per_replay(tokens, device)
    copies = _cold_copies(layer, count, all_bytes, always_read)
    calls, sizes, operations = [], [], []
    torch.manual_seed(tokens)
    for call in range(count):
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
        input_ids = torch.randint(1 if table is None else len(table), (tokens,), device=device)
        ids, weights = layer.route(x, input_ids)
        calls.append(functools.partial(copies[call % len(copies)], x, input_ids))
        used = ids[ids < held]
        sizes.append(len(used.unique()) * expert_bytes + always_read + 2 * x.nbytes)
        operations.append(2 * (len(used) * _weights(experts) + tokens * always_used))

    x, ids, weights = (tensor[: measure.CHECKED_TOKENS] for tensor in (x, ids, weights))
    expected = layer._result(x.float(), ids, weights, _reference)
    error = measure.relative_error(calls[-1]()[: measure.CHECKED_TOKENS], expected)
    plan = experts.explain(tokens, top_k)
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
        asked_precision=experts.precision,
    )


def _scales(weight: om.Weight) -> str:
    """In the words of `Shape`."""
    if weight.scale is None or weight.block is not None:
        return "block"
    return "tensor" if weight.scale[0].numel() == 1 else "channel"
