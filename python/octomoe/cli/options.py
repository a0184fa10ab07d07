"""Options that several commands share."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import typer

from octomoe.bench import shapes
from octomoe.bench.data import ROUTINGS
from octomoe.weight import FORMATS


def _own(help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=help_text, rich_help_panel="Your own shape")
    return option


MODEL_HELP = "A checkpoint's folder, or its name on the Hub."
Model = Annotated[str | None, typer.Argument(help=MODEL_HELP)]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="auto, a16, a8 or fast.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
Shapes = Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(shapes.SHAPES)}.")]
Tokens = Annotated[str | None, typer.Option(help="Batch sizes, such as 1,16,1024.")]
Routing = Annotated[str, typer.Option(help="uniform, zipf, or hot (one expert gets every token).")]
Format = Annotated[
    str | None, typer.Option(help=f"In place of the layer's own: {', '.join(FORMATS)}.")
]
Experts = Annotated[int | None, _own("Over all ranks.")]
LocalExperts = Annotated[int | None, _own("On this rank; by default all.")]
TopK = Annotated[int | None, _own("Experts for each token.")]
Hidden = Annotated[int | None, _own("The size of a token.")]
Intermediate = Annotated[int | None, _own("On this rank.")]
Scales = Annotated[str | None, _own("block (128x128, the default), channel or tensor.")]


def layers(
    names: list[str] | None,
    experts: int | None,
    local_experts: int | None,
    top_k: int | None,
    hidden: int | None,
    intermediate: int | None,
    scales: str | None,
) -> list[shapes.Shape]:
    """The named layers, and the user's own if any of its options is given."""
    named = [shapes.named(name) for name in names or []]
    if {experts, local_experts, top_k, hidden, intermediate, scales} == {None}:
        return named
    if experts is None or top_k is None or hidden is None or intermediate is None:
        raise ValueError(
            "your own shape needs all of --experts, --top-k, --hidden and --intermediate."
        )
    held = experts if local_experts is None else local_experts
    return [
        *named,
        shapes.Shape("custom", experts, held, top_k, hidden, intermediate, scales or "block"),
    ]


def in_format(layer: shapes.Shape, format: str | None) -> shapes.Shape:
    return layer if format is None else dataclasses.replace(layer, format=format)


def check_routing(routing: str) -> None:
    if routing not in ROUTINGS:
        raise ValueError(f"routing is {routing!r}, but must be one of {', '.join(ROUTINGS)}.")


def parse_choices(name: str, text: str, choices: Sequence[str]) -> tuple[str, ...]:
    parts = tuple(dict.fromkeys(part.strip() for part in text.split(",")))
    if not {*parts} <= {*choices}:
        raise ValueError(
            f"{name} is {text!r}, but must be one of {', '.join(choices)}, or several between "
            "commas."
        )
    return parts


def parse_tokens(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"tokens is {text!r}, but must be positive integers between commas.")
    return tuple(map(int, parts))
