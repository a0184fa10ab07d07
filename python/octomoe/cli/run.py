"""`octomoe run`: one layer, checked and timed."""

import dataclasses
from typing import Annotated

import torch
import typer

from octomoe.bench import machine, models, shapes
from octomoe.bench.floor import Floor
from octomoe.bench.measure import LayerBench
from octomoe.bench.results import Cell, Results
from octomoe.checkpoint.blocks import moe_layers
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.loading import load
from octomoe.cli import options
from octomoe.cli.steps import Steps

#: The accuracy promises: for a16 in every row, and for a8 in 99% of rows.
ERROR_BOUNDS = {"a16": 0.01, "a8": 0.08}


def _measure_model(
    model: str,
    index: int | None,
    device: torch.device,
    precision: str,
    format: str | None,
    tokens: int,
    steps: Steps,
) -> tuple[Cell, str | None]:
    """With `format`, also what that does to the results, in words."""
    steps.start("Reading the model")
    files = Files(model)
    index = next(iter(moe_layers(files)), 0) if index is None else index
    layer = load(model, index, device=device)
    original = layer.experts
    if format is not None:
        steps.start(f"Converting its experts to {format.upper()}")
        layer.experts = models.in_format(original, format)
    if precision != "auto":
        layer.experts = dataclasses.replace(layer.experts, precision=precision)
    change = format and (
        f"{models.difference(layer, original):.2%} change in the routed experts' results, against "
        f"the model's own {original.down.format.upper()}"
    )
    del original
    steps.start("Checking and timing")
    name = f"{models.name_of(files)}, layer {index}"
    return models.measure_layer(layer, name, tokens, Floor(device)), change


def run(
    model: options.Model = None,
    *,
    layer: Annotated[
        int | None, typer.Option(help="The model's; by default its first with experts.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(help=f"In place of a model: {', '.join(shapes.SHAPES)}.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1)] = 1,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    format: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Run a model's layer or a random one, check it against the reference and time it."""
    where = machine.select_device(device)
    if model is None and layer is not None:
        raise ValueError("--layer was given, but it needs a MODEL.")
    if model is not None and shape is not None:
        raise ValueError("--shape was given, but a MODEL has its own.")
    # Which also refuses an unknown format before a model is read.
    sizes = options.in_format(shapes.named(shape or "qwen3-30b"), format)
    with Steps() as steps:
        if model is None:
            steps.start("Making random weights")
            bench = LayerBench(sizes, where, precision=precision)
            steps.start("Checking and timing")
            cell, change = bench.measure(tokens, Floor(where)), None
        else:
            cell, change = _measure_model(model, layer, where, precision, format, tokens, steps)
    results = Results(machine.describe(where), [cell])
    bound = ERROR_BOUNDS[cell.precision]
    if as_json:
        typer.echo(results.to_json(), nl=False)
    else:
        limit = (
            "a plain read of the same bytes"
            if cell.read_us >= cell.arithmetic_us
            else "peak arithmetic"
        )
        typer.echo(
            f"layer   {cell.shape.name}, {cell.shape.format.upper()}, "
            f"{tokens} token{'s' if tokens > 1 else ''}\n"
            f"device  {results.machine['device']}\n"
            f"kernel  {cell.ours.name}, {cell.precision}\n"
            f"error   {cell.ours.error:.2%} against the FP64 reference (bound {bound:.0%})\n"
            f"time    {cell.ours.us:,.1f} us\n"
            f"limit   {cell.floor_us / cell.ours.us:.0%} of the hardware's: {limit} takes "
            f"{cell.floor_us:,.1f} us"
        )
    if change:
        typer.echo(f"format  {change}", err=as_json)
    if not cell.ours.error < bound:
        raise RuntimeError(f"the error is {cell.ours.error:.2%}, but must be under {bound:.0%}.")
