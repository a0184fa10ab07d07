"""`octomoe bench`: layers against batch sizes, beside the floor and PyTorch."""

import importlib.util
import os
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from octomoe.bench import machine, shapes
from octomoe.bench.data import ROUTINGS
from octomoe.bench.floor import Floor
from octomoe.bench.measure import LayerBench
from octomoe.bench.results import Cell, Results
from octomoe.cli import options


def _own(help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=help_text, rich_help_panel="Your own shape")
    return option


def bench(
    *,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeatable: {', '.join(shapes.SHAPES)}. "
            "By default the first five on a GPU, and qwen3-30b on the CPU."
        ),
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="Batch sizes, such as 1,16,1024.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    routing: Annotated[
        str, typer.Option(help="uniform, zipf, or hot (one expert gets every token).")
    ] = "uniform",
    from_logits: Annotated[bool, typer.Option("--from-logits", help="Time the top-k too.")] = False,
    peers: Annotated[bool, typer.Option(help="Time PyTorch too.")] = True,
    output: Annotated[Path, typer.Option(dir_okay=False, help="The JSON file to write.")] = Path(
        "octomoe-bench.json"
    ),
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="A .png or .svg file to draw the results in."),
    ] = None,
    as_json: options.Json = False,
    experts: Annotated[int | None, _own("Over all ranks.")] = None,
    local_experts: Annotated[int | None, _own("On this rank; by default all.")] = None,
    top_k: Annotated[int | None, _own("Experts for each token.")] = None,
    hidden: Annotated[int | None, _own("The size of a token.")] = None,
    intermediate: Annotated[int | None, _own("On this rank.")] = None,
    scales: Annotated[str | None, _own("block (128x128, the default), channel or tensor.")] = None,
) -> None:
    """Time layers at several batch sizes, beside the hardware's floor and PyTorch."""
    where = machine.select_device(device)
    layers = [shapes.named(name) for name in shape or []]
    if any(
        value is not None for value in (experts, local_experts, top_k, hidden, intermediate, scales)
    ):
        if experts is None or top_k is None or hidden is None or intermediate is None:
            raise ValueError(
                "your own shape needs all of --experts, --top-k, --hidden and --intermediate."
            )
        held = experts if local_experts is None else local_experts
        layers.append(
            shapes.Shape("custom", experts, held, top_k, hidden, intermediate, scales or "block")
        )
    if not layers:
        layers = [shapes.named(name) for name in shapes.DEFAULT_SHAPES[where.type]]
    sizes = shapes.DEFAULT_TOKENS[where.type] if tokens is None else _parse_tokens(tokens)
    if routing not in ROUTINGS:
        raise ValueError(f"routing is {routing!r}, but must be one of {', '.join(ROUTINGS)}.")
    _check_writable("output", output)
    if plot is not None:
        _check_plot(plot)

    results = Results(machine.describe(where), [])
    limits = Floor(where)
    console = Console(stderr=True)
    # Redrawn only between cells: a background thread would disturb the CPU timings.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(layers) * len(sizes))
        for layer in layers:
            progress.update(task, description=f"{layer.name}: making weights", refresh=True)
            layer_bench = LayerBench(layer, where, precision=precision, with_peers=peers)
            for size in sizes:
                step = f"{layer.name}, {size} tokens"
                progress.update(task, description=step, refresh=True)
                if not console.is_terminal:
                    typer.echo(step, err=True)
                results.cells.append(
                    layer_bench.measure(size, limits, routing=routing, from_logits=from_logits)
                )
                progress.advance(task)
            del layer_bench

    results.save(output)
    if plot is not None:
        from octomoe.bench.plot import save  # matplotlib is optional.

        save(results, plot)
    if as_json:
        typer.echo(results.to_json(), nl=False)
    else:
        Console(markup=False, width=120).print(_table(results))
        typer.echo(f"Wrote {output}", err=True)


def _check_writable(name: str, path: Path) -> None:
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ValueError(f"{name} is {str(path)!r}, but its folder is missing or not writable.")


def _check_plot(path: Path) -> None:
    _check_writable("plot", path)
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"plot is {str(path)!r}, but must end in .png or .svg.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plot needs matplotlib: pip install 'octomoe[plot]'.")


def _parse_tokens(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"tokens is {text!r}, but must be positive integers between commas.")
    return tuple(map(int, parts))


def _table(results: Results) -> Table:
    title = ", ".join(f"{key} {value}" for key, value in results.machine.items())
    table = Table("shape", "kernel", title=title, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    headings = "tokens, us, floor us, x floor, error, PyTorch us, its error, speed-up"
    for heading in headings.split(", "):
        table.add_column(heading, justify="right")
    for cell in results.cells:
        table.add_row(*_row(cell))
    return table


def _row(cell: Cell) -> list[str]:
    ours, peer = cell.ours, cell.best_peer
    row = [cell.shape.name, f"{ours.name} {cell.precision}", f"{cell.tokens:,}", f"{ours.us:,.1f}"]
    row += [f"{cell.floor_us:,.1f}", f"{ours.us / cell.floor_us:.2f}", f"{ours.error:.2%}"]
    if peer is None:
        return [*row, "-", "-", "-"]
    return [*row, f"{peer.us:,.1f}", f"{peer.error:.2%}", f"{peer.us / ours.us:.2f}x"]
