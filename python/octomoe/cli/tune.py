"""`octomoe tune`: the plan's best choices for a layer on this GPU."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from octomoe import _tuning
from octomoe.bench import machine, measure
from octomoe.bench.search import Outcome, search
from octomoe.cli import options

DEFAULT_TOKENS = tuple(2**power for power in range(15))


def tune(
    *,
    shape: options.Shapes = None,
    tokens: options.Tokens = None,
    device: options.Device = "cuda",
    format: options.Format = None,
    routing: options.Routing = "uniform",
    folder: Annotated[
        Path, typer.Option(envvar=_tuning.VARIABLE, file_okay=False, help="Where the files go.")
    ] = Path("octomoe-tuning"),
    as_json: options.Json = False,
    experts: options.Experts = None,
    local_experts: options.LocalExperts = None,
    top_k: options.TopK = None,
    hidden: options.Hidden = None,
    intermediate: options.Intermediate = None,
    scales: options.Scales = None,
) -> None:
    """Search the plan's choices for a layer on this GPU, and save them for OCTOMOE_TUNING_DIR."""
    layers = options.layers(shape, experts, local_experts, top_k, hidden, intermediate, scales)
    if not layers:
        raise ValueError("tune needs --shape, or --experts, --top-k, --hidden and --intermediate.")
    layers = [options.in_format(layer, format) for layer in layers]
    sizes = DEFAULT_TOKENS if tokens is None else options.parse_tokens(tokens)
    if max(sizes) > _tuning.MOST_TOKENS:
        raise ValueError(f"tokens is {tokens!r}, but each must be at most {_tuning.MOST_TOKENS}.")
    options.check_routing(routing)
    where = machine.select_device(device)
    if where.type != "cuda":
        raise ValueError(
            f"device is {device!r}, but must be a GPU: the CPU has no choices to tune."
        )
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"folder is {str(folder)!r}, but must be writable.")

    report = []
    for layer in layers:
        copies = measure.random_copies(layer, where, "auto")
        path = folder / copies[0]._tuning_key().file_name()
        _tuning.load(path)  # A damaged file stops the search before it starts.
        typer.echo(f"{layer.name}\ntokens  untuned us    tuned us  choices", err=as_json)
        for size in sizes:
            outcome = search(copies, measure.random_batches(layer, size, where, routing))
            _tuning.save(path, [outcome.entry])
            typer.echo(_line(outcome), err=as_json)
            report.append(
                {"shape": layer.name, **outcome._asdict(), "entry": outcome.entry.given()}
            )
        typer.echo(f"Wrote {path}", err=True)
        del copies
    if as_json:
        typer.echo(json.dumps(report, indent=1))


def _line(outcome: Outcome) -> str:
    choices = [f"{name}={value}" for name, value in outcome.entry.given().items()][2:]
    text = " ".join(choices) or "the planner's"
    return f"{outcome.entry.tokens:6}  {outcome.untuned_us:10.1f}  {outcome.tuned_us:10.1f}  {text}"
