"""The `octomoe` command."""

import sys

import torch
import typer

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
)
app.command()(info)
app.command()(run)
app.command()(bench)
app.command()(tune)
app.command()(quantize)


def main() -> None:
    try:
        with torch.inference_mode():
            app(prog_name="octomoe")
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"octomoe: {error}")
