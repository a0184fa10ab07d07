"""`octomoe quantize`: a checkpoint's experts to block FP8."""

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

from octomoe.bench import machine
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.quantizing import quantize_checkpoint
from octomoe.checkpoint.shard import printable
from octomoe.cli import options

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def quantize(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    output: Annotated[Path, typer.Argument(help="The folder to create.")],
    *,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Copy a checkpoint, with its experts in block FP8 that transformers loads."""
    progress = functools.partial(track, description="Tensors", console=Console(stderr=True))
    with _unwinding_on_signals():
        summary = quantize_checkpoint(Files(model), output, machine.select_device(device), progress)
    if as_json:
        typer.echo(json.dumps({"output": str(output), **summary._asdict()}, indent=1))
        return
    sizes = (f"{size / 1e6:,.0f} MB" for size in (summary.bytes_before, summary.bytes_after))
    typer.echo(
        f"Wrote {output}: {summary.quantized_tensors:,} tensors quantised, {' to '.join(sizes)}"
    )
    for name, why in summary.left_out.items():
        typer.echo(f"Left out {printable(name)}: {why}")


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
