"""`octomoe quantize`: a checkpoint's experts to block FP8."""

import functools
import json
import signal
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from octomoe.bench import machine
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.quantizing import quantize_checkpoint
from octomoe.cli import options


def quantize(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    output: Annotated[Path, typer.Argument(help="The folder to create.")],
    *,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Copy a checkpoint, with its experts in block FP8 that transformers loads."""
    progress = functools.partial(track, description="Shards", console=Console(stderr=True))
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    try:
        summary = quantize_checkpoint(Files(model), output, machine.select_device(device), progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    if as_json:
        typer.echo(json.dumps({"output": str(output), **summary._asdict()}, indent=1))
    else:
        sizes = (f"{size / 1e6:,.0f} MB" for size in (summary.bytes_before, summary.bytes_after))
        typer.echo(
            f"Wrote {output}: {summary.quantized_tensors:,} tensors quantised, {' to '.join(sizes)}"
        )
