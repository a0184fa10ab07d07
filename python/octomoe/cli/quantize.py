"""`octomoe quantize`: a checkpoint's experts to 8 or 4 bits."""

import contextlib
import functools
import json
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from octomoe._recipe import Recipe
from octomoe.bench import machine
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.quantizing import quantize_checkpoint
from octomoe.checkpoint.shard import printable
from octomoe.cli import options

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_BLOCK_FP8 = "fp8_block"
_INT8_GROUP = 64
FORMATS = (_BLOCK_FP8, "fp8", "int8", "int4", "mxfp4", "nvfp4")


def quantize(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    output: Annotated[Path, typer.Argument(help="The folder to create.")],
    *,
    format: Annotated[str, typer.Option(help=f"{', '.join(FORMATS)}.")] = _BLOCK_FP8,
    group_size: Annotated[
        int | None,
        typer.Option(help="Columns that share a scale: by default 32 in int4, and 64 in int8."),
    ] = None,
    zero_points: Annotated[
        bool, typer.Option("--zero-points", help="A zero point for each scale of int4 or int8.")
    ] = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Copy a checkpoint, with its routed experts quantised."""
    recipe = recipe_of(format, group_size, zero_points)
    progress = functools.partial(track, description="Tensors", console=Console(stderr=True))
    with _unwinding_on_signals():
        where = machine.select_device(device)
        summary = quantize_checkpoint(Files(model), output, where, progress, recipe)
    if as_json:
        typer.echo(json.dumps({"output": str(output), **summary._asdict()}, indent=1))
        return
    sizes = (f"{size / 1e6:,.0f} MB" for size in (summary.bytes_before, summary.bytes_after))
    typer.echo(
        f"Wrote {output}: {summary.quantized_tensors:,} tensors quantised, {' to '.join(sizes)}"
    )
    for name, why in summary.left_out.items():
        typer.echo(f"Left out {printable(name)}: {why}")


def recipe_of(format: str, group_size: int | None, zero_points: bool) -> Recipe | None:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}, but must be one of {', '.join(FORMATS)}.")
    if format in (_BLOCK_FP8, "fp8") and (group_size is not None or zero_points):
        raise ValueError(f"--group-size or --zero-points was given, but {format} takes neither.")
    if format == _BLOCK_FP8:
        return None
    if format == "fp8":
        return Recipe(format, None)
    if format == "int8":  # compressed-tensors adds 128, and some of vLLM's kernels need groups.
        format, group_size = "uint8", _INT8_GROUP if group_size is None else group_size
    return Recipe.of("quantize", format, group_size, zero_points)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """So that the draft is removed. A signal that is ignored, as under nohup, stays so."""
    before = {ending: signal.getsignal(ending) for ending in _ENDINGS}
    caught = [ending for ending, handler in before.items() if handler != signal.SIG_IGN]

    def unwind(number: int, _: object) -> None:
        for ending in caught:  # A second one would cut the removal short.
            signal.signal(ending, signal.SIG_IGN)
        raise SystemExit(128 + number)

    try:
        for ending in caught:
            signal.signal(ending, unwind)
        yield
    finally:
        for ending in caught:
            signal.signal(ending, before[ending])
