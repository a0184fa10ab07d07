"""Tuning files: measured choices for one layer on one GPU. docs/tuning.md has the format."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from octomoe._files import write_whole

FORMAT = "octomoe-tuning"
VERSION = 1
VARIABLE = "OCTOMOE_TUNING_DIR"
MOST_TOKENS = 2**24


class Entry(NamedTuple):
    """octomoe::Tuning. A choice that is None stays the planner's."""

    tokens: int
    top_k: int
    decode: bool | None = None
    pair_blocks: bool | None = None
    sort_x: bool | None = None
    keep_in_l2: bool | None = None
    combine_early: bool | None = None

    def given(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value is not None}


CHOICES = Entry._fields[2:]


class Key(NamedTuple):
    experts: int
    local_experts: int
    hidden: int
    intermediate: int
    format: str
    device: str

    def file_name(self) -> str:
        device = re.sub(r"\W+", "_", self.device)
        sizes = f"E{self.local_experts}of{self.experts}-H{self.hidden}-I{self.intermediate}"
        return f"{sizes}-{self.format}-{device}.json"


def folder() -> Path | None:
    """The folder that the environment names, if it names one."""
    name = os.environ.get(VARIABLE)
    if name and not Path(name).is_dir():
        raise ValueError(f"{VARIABLE} is {name!r}, but must be a folder.")
    return Path(name) if name else None


def load(path: Path) -> tuple[Entry, ...]:
    """The entries of a file, and none if there is no such file."""
    if not path.exists():
        return ()
    try:
        return _parse(json.loads(path.read_bytes()))
    except (ValueError, OSError, RecursionError) as error:
        raise ValueError(f"the tuning file {str(path)!r} cannot be used: {error}") from None


def save(path: Path, entries: Iterable[Entry]) -> None:
    """Adds `entries` to the file, in place of any for the same batches."""
    merged = {(entry.top_k, entry.tokens): entry for entry in (*load(path), *entries)}
    rows = [merged[batch].given() for batch in sorted(merged)]
    document = {"format": FORMAT, "version": VERSION, "entries": rows}
    write_whole(path, (json.dumps(document, indent=1) + "\n").encode())


def _parse(document: object) -> tuple[Entry, ...]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"it must be a JSON object whose format is {FORMAT!r}.")
    if document.get("version") != VERSION:
        raise ValueError(f"version is {document.get('version')!r}, but must be {VERSION}.")
    if not isinstance(rows := document.get("entries"), list):
        raise ValueError(f"entries is {rows!r}, but must be a list.")
    return tuple(_parse_entry(f"entries[{index}]", row) for index, row in enumerate(rows))


def _parse_entry(where: str, row: object) -> Entry:
    if not isinstance(row, dict) or not {"tokens", "top_k"} <= set(row) <= set(Entry._fields):
        raise ValueError(
            f"{where} is {row!r}, but must have tokens and top_k, "
            f"and may have {', '.join(CHOICES)}."
        )
    for name in Entry._fields:
        value = row.get(name)
        if name in ("top_k", "tokens"):
            most = 64 if name == "top_k" else MOST_TOKENS
            if type(value) is not int or not 1 <= value <= most:
                raise ValueError(f"{where}.{name} is {value!r}, but must be from 1 to {most}.")
        elif not isinstance(value, bool | None):
            raise ValueError(f"{where}.{name} is {value!r}, but must be true or false.")
    return Entry(**row)
