"""Options that several commands share."""

from typing import Annotated

import typer

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="auto, a16 or a8.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
