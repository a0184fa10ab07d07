"""`octomoe run`: one layer, checked and timed."""

from typing import Annotated

import typer

from octomoe.bench import machine, shapes
from octomoe.bench.floor import Floor
from octomoe.bench.measure import LayerBench
from octomoe.bench.results import Results
from octomoe.cli import options

#: The accuracy promises: for a16 in every row, and for a8 in 99% of rows.
ERROR_BOUNDS = {"a16": 0.01, "a8": 0.08}


def run(
    *,
    shape: Annotated[str, typer.Option(help=f"One of {', '.join(shapes.SHAPES)}.")] = "qwen3-30b",
    tokens: Annotated[int, typer.Option(min=1)] = 1,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    format: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Run a layer with random weights, check it against the reference and time it."""
    where = machine.select_device(device)
    layer = LayerBench(options.in_format(shapes.named(shape), format), where, precision=precision)
    cell = layer.measure(tokens, Floor(where))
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
            f"layer   {shape}, {cell.shape.format.upper()}, {tokens} token{'s' if tokens > 1 else ''}\n"
            f"device  {results.machine['device']}\n"
            f"kernel  {cell.ours.name}, {cell.precision}\n"
            f"error   {cell.ours.error:.2%} against the FP64 reference (bound {bound:.0%})\n"
            f"time    {cell.ours.us:,.1f} us\n"
            f"limit   {cell.floor_us / cell.ours.us:.0%} of the hardware's: {limit} takes "
            f"{cell.floor_us:,.1f} us"
        )
    if not cell.ours.error < bound:
        raise RuntimeError(f"the error is {cell.ours.error:.2%}, but must be under {bound:.0%}.")
