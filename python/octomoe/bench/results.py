"""A benchmark's results, and their file format."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from octomoe._files import write_whole
from octomoe.bench.shapes import Shape

FORMAT = "octomoe-bench"
VERSION = 1


@dataclass(frozen=True)
class Timing:
    name: str
    us: float
    error: float  #: Relative L2, against the reference, over the first few tokens.


@dataclass(frozen=True)
class Cell:
    shape: Shape
    tokens: int
    routing: str
    from_logits: bool
    precision: str
    touched_bytes: float
    operations: float
    read_us: float
    arithmetic_us: float
    ours: Timing  #: Named for its kernel.
    peers: list[Timing]
    asked_precision: str = "auto"  #: The layer's option, from which its plan chose `precision`.

    @property
    def floor_us(self) -> float:
        return max(self.read_us, self.arithmetic_us)


@dataclass(frozen=True)
class Results:
    machine: dict[str, str | int]
    cells: list[Cell]

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(document, indent=1) + "\n"

    def save(self, path: Path) -> None:
        write_whole(path, self.to_json().encode())
