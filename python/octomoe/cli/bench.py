"""`octomoe bench`: layers against batch sizes, beside the floor and other libraries."""

import dataclasses
import functools
import gc
import importlib.util
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from octomoe.bench import blocks, data, machine, models, shapes
from octomoe.bench.floor import Floor
from octomoe.bench.measure import LayerBench
from octomoe.bench.peers import OPTIONAL, installed
from octomoe.bench.peers.vllm import BACKENDS
from octomoe.bench.results import Cell, Results, Timing
from octomoe.bench.warming import warm_up
from octomoe.checkpoint.files import Files
from octomoe.cli import options
from octomoe.cli.serving import bench_engine
from octomoe.experts import PRECISIONS


def bench(
    model: options.Model = None,
    *,
    shape: options.Shapes = None,
    tokens: options.Tokens = None,
    device: options.Device = "auto",
    precision: Annotated[
        str, typer.Option(help="auto, a16, a8 or fast; or several, such as a16,fast.")
    ] = "auto",
    format: options.Format = None,
    routing: options.Routing = "uniform",
    from_logits: Annotated[bool, typer.Option("--from-logits", help="Time the top-k too.")] = False,
    block: Annotated[
        bool,
        typer.Option("--block", help="Time an om.Layer, with its router and a shared expert."),
    ] = False,
    invariant: Annotated[
        bool, typer.Option("--invariant", help="Time batch_invariant too, as a peer.")
    ] = False,
    peers: Annotated[bool, typer.Option(help="Time PyTorch too.")] = True,
    against: Annotated[
        bool,
        typer.Option("--against", help="Time the installed serving engines' layers too."),
    ] = False,
    backends: Annotated[
        str | None,
        typer.Option(help=f"With --against, only these of vLLM's: {', '.join(BACKENDS)}."),
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="vllm: time the whole model there, with and without us.")
    ] = None,
    model_layers: Annotated[
        int | None, typer.Option("--layers", help="With --engine: only the first so many layers.")
    ] = None,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick", help="With --engine: start the runs at once, with your caches. All must fit."
        ),
    ] = False,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="A JSON file to write the results to.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="A .png or .svg file to draw the results in."),
    ] = None,
    as_json: options.Json = False,
    experts: options.Experts = None,
    local_experts: options.LocalExperts = None,
    top_k: options.TopK = None,
    hidden: options.Hidden = None,
    intermediate: options.Intermediate = None,
    scales: options.Scales = None,
) -> None:
    """Time layers at several batch sizes, beside the hardware's floor and other libraries.

    A model gives its shape, from its config.json alone. With no model or shape, it takes the
    first seven shapes on a GPU, and qwen3-30b on the CPU. With --engine, the whole model
    generates, with random weights, and under OCTOMOE_GPU_BYTES if that is set.
    """
    layers = options.layers(shape, experts, local_experts, top_k, hidden, intermediate, scales)
    if output is not None:
        _check_writable("output", output)
    if engine is not None:
        defaults = (device, precision, routing) == ("auto", "auto", "uniform")
        if any((layers, plot, from_logits, block, invariant, against, backends, not defaults)):
            raise ValueError(
                "--engine takes only a model, --layers, --format, --quick, --tokens, --output and "
                "--json."
            )
        bench_engine(
            engine, model, model_layers, tokens, output, format=format, quick=quick, as_json=as_json
        )
        return
    if model_layers is not None:
        raise ValueError(f"layers is {model_layers}, but only --engine takes it.")
    if quick:
        raise ValueError("--quick was given, but only --engine takes it.")
    if backends is not None and not against:
        raise ValueError(f"backends is {backends!r}, but only --against takes it.")
    if block and (against or invariant or routing != "uniform"):
        raise ValueError("--block takes no --against, --invariant or --routing.")
    chosen = BACKENDS if backends is None else options.parse_choices("backends", backends, BACKENDS)
    precisions = options.parse_choices("precision", precision, PRECISIONS)
    where = machine.select_device(device)
    if model is not None:
        layers.insert(0, models.shape_of(Files(model), format))
    names = blocks.DEFAULT_SHAPES if block else shapes.DEFAULT_SHAPES[where.type]
    layers = layers or [shapes.named(name) for name in names]
    cases = _cases([options.in_format(layer, format) for layer in layers], precisions, where)
    usual = blocks.DEFAULT_TOKENS if block else shapes.DEFAULT_TOKENS[where.type]
    sizes = usual if tokens is None else options.parse_tokens(tokens)
    options.check_routing(routing)
    if plot is not None:
        _check_plot(plot)

    if where.type == "cpu":
        machine.keep_freed_memory()
    versions = _find_peers(where) if against else {}
    libraries = [*["pytorch"] * peers, *["invariant"] * invariant, *versions]
    results = Results({**machine.describe(where), **versions}, [])
    if where.type == "cuda" and "vllm" in versions:
        typer.echo("Compiling vLLM's kernels", err=True)
        warm_up(cases, sizes, where, chosen, from_logits=from_logits)
    limits = Floor(where)
    console = Console(stderr=True, markup=False)
    # Redrawn only between cells: a background thread would disturb the CPU timings.
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases) * len(sizes))
        for layer, asked in cases:
            progress.update(task, description=f"{layer.name}: making weights", refresh=True)
            measure: Callable[[int, Floor], Cell]
            if block:
                measure = blocks.BlockBench(layer, where, precision=asked).measure
            else:
                measure = functools.partial(
                    LayerBench(
                        layer, where, precision=asked, against=libraries, backends=chosen
                    ).measure,
                    routing=routing,
                    from_logits=from_logits,
                )
            for size in sizes:
                step = f"{layer.name}, {size} tokens"
                progress.update(task, description=step, refresh=True)
                if not console.is_terminal:
                    typer.echo(step, err=True)
                results.cells.append(measure(size, limits))
                progress.advance(task)
            del measure
            gc.collect()  # vLLM's layers are in cycles.

    if output is not None:
        results.save(output)
        typer.echo(f"Wrote {output}", err=True)
    if plot is not None:
        from octomoe.bench.plot import save  # matplotlib is optional.

        save(results, plot)
    if as_json:
        typer.echo(results.to_json(), nl=False)
    else:
        Console(markup=False, emoji=False, width=150).print(_table(results))


def _cases(
    layers: list[shapes.Shape], precisions: tuple[str, ...], device: torch.device
) -> list[tuple[shapes.Shape, str]]:
    """Each layer with each precision that its format has, found before any is measured."""
    cases, refusals = [], []
    for layer, precision in itertools.product(layers, precisions):
        small = dataclasses.replace(layer, local_experts=1, hidden=128, intermediate=128)
        try:
            data.random_experts(small, device, precision).explain(1, layer.top_k)
        except ValueError as error:
            refusals.append(f"{layer.name} is left out: {error}")
            if len(refusals) == len(layers) * len(precisions):
                raise
        else:
            cases.append((layer, precision))
    for refusal in refusals:
        typer.echo(refusal, err=True)
    return cases


def _find_peers(device: torch.device) -> dict[str, str]:
    versions = installed(device.type)
    if absent := [name for name in OPTIONAL[device.type] if name not in versions]:
        typer.echo(f"Left out, because not installed: {', '.join(absent)}", err=True)
    return versions


def _check_writable(name: str, path: Path) -> None:
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ValueError(f"{name} is {str(path)!r}, but its folder is missing or not writable.")


def _check_plot(path: Path) -> None:
    _check_writable("plot", path)
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"plot is {str(path)!r}, but must end in .png or .svg.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plot needs matplotlib: pip install 'octomoe[plot]'.")


def _table(results: Results) -> Table:
    title = ", ".join(f"{key} {value}" for key, value in results.machine.items())
    headings = [
        "shape",
        "tokens",
        "kernel",
        "us",
        "x floor",
        "of read",
        "of peak",
        "error",
        "our speed-up",
    ]
    table = Table(*headings, title=title, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for column in table.columns:
        column.justify = "left" if column.header in ("shape", "kernel") else "right"
    for cell in results.cells:
        ours = f"octomoe {cell.ours.name} {cell.shape.format} {cell.precision}"
        table.add_row(cell.shape.name, f"{cell.tokens:,}", ours, *_figures(cell, cell.ours))
        for peer in cell.peers:
            speed_up = f"{peer.us / cell.ours.us:.2f}x"
            table.add_row("", "", peer.name, *_figures(cell, peer), speed_up)
    return table


def _figures(cell: Cell, timing: Timing) -> list[str]:
    shares = [f"{limit / timing.us:.0%}" for limit in (cell.read_us, cell.arithmetic_us)]
    return [f"{timing.us:,.1f}", f"{timing.us / cell.floor_us:.2f}", *shares, f"{timing.error:.2%}"]
