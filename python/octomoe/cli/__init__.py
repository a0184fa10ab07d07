"""The `octomoe` command."""

import contextlib
import sys
from typing import Annotated

import torch
import typer
from safetensors import SafetensorError

import octomoe
from octomoe.cli import terminal
from octomoe.cli.bench import bench
from octomoe.cli.info import info
from octomoe.cli.quantize import quantize
from octomoe.cli.run import run
from octomoe.cli.tune import tune

app = typer.Typer(
    help="The fused, quantised Mixture-of-Experts layer, for Hopper GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(info)
app.command()(run)
app.command()(bench)
app.command()(tune)
app.command()(quantize)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"octomoe {octomoe.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        with terminal.text_only(), torch.inference_mode():
            app(prog_name="octomoe")
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, SafetensorError) as error:
        _drop_unwritable_output()
        sys.exit(f"octomoe: {terminal.printable(str(error) or type(error).__name__)}")


def _drop_unwritable_output() -> None:
    """On a full disk, Python would try it again as it exits, and report a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError):
            sys.stdout.close()
