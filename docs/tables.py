"""Rewrites the tables of the manual and the README from results/: python docs/tables.py

A table follows a comment that names its kind and its files, such as <!-- times: xeon-*.json -->.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent
RESULTS = DOCS / "results"
PAGES = (*DOCS.glob("*.md"), DOCS.parent / "README.md")

Record = dict[str, Any]
Lines = list[list[str]]


def time(cell: Record) -> str:
    us = cell["ours"]["us"]
    text = f"{us:,.{int(us < 100)}f} ({us / max(cell['read_us'], cell['arithmetic_us']):.2f})"
    return f"*{text}*" if cell["precision"] == "a8" else text


def peers_ratio(cell: Record) -> float:
    return float(min(peer["us"] for peer in cell["peers"]) / cell["ours"]["us"])


def speed_up(cell: Record) -> str:
    ratio = peers_ratio(cell)
    return f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}"


def plugins_speed_up(cell: Record) -> str:
    engine, plugin = cell["peers"]
    return f"{engine['us'] / plugin['us']:.2f}"


def label(cell: Record, machine: Record) -> str:
    asked = cell["asked_precision"]
    parts = (cell["shape"]["format"].upper(), asked != "auto" and asked, machine.get("isa"))
    return ", ".join([f"`{cell['shape']['name']}`", *filter(None, parts)])


def layers(text_of: Callable[[Record], str], files: list[Record]) -> Lines:
    rows: dict[str, dict[int, str]] = defaultdict(dict)
    for results in files:
        for cell in results["cells"]:
            rows[label(cell, results["machine"])][cell["tokens"]] = text_of(cell)
    tokens = sorted({count for row in rows.values() for count in row})
    return [
        ["Tokens", *(f"{count:,}" for count in tokens)],
        *([name, *(row.get(count, "") for count in tokens)] for name, row in rows.items()),
    ]


def serving(files: list[Record]) -> Lines:
    (results,) = files
    theirs, ours = (
        [*results[side]["decode_ms"].values(), results[side]["prefill_ms"]]
        for side in ("engine", "octomoe")
    )
    batches = (f"Decode, batch {batch}" for batch in results["engine"]["decode_ms"])
    return [
        ["One step", *batches, "Prefill, 8,192 tokens"],
        ["vLLM", *(f"{ms:.2f} ms" for ms in theirs)],
        ["With octomoe", *(f"{ms:.2f} ms" for ms in ours)],
        ["Speed-up", *(f"{a / b:.2f}" for a, b in zip(theirs, ours, strict=True))],
    ]


def budget(files: list[Record]) -> Lines:
    def column(results: Record) -> dict[str, str]:
        whole, ours, theirs = (
            [*results[run]["decode_ms"].values(), results[run]["prefill_ms"]]
            for run in ("all_gpu", "budget", "cpu_offload")
        )
        batches = (f"Decode, batch {batch}" for batch in results["budget"]["decode_ms"])
        sizes = (results[key] / 2**30 for key in ("gpu_bytes", "expert_bytes"))
        cells = {"Experts on the GPU": "{:.0f} of {:.0f} GiB".format(*sizes)}
        for step, a, b, c in zip(
            [*batches, "Prefill, 8,192 tokens"], whole, ours, theirs, strict=True
        ):
            cells[f"{step}: all on the GPU"] = f"{a:,.1f} ms"
            cells[f"{step}: **under the budget**"] = f"**{b:,.1f} ms**"
            cells[f"{step}: `--cpu-offload-gb`"] = f"{c:,.1f} ms"
        cells["Batch 1: merely reading the host's experts"] = f"{results['host']['read_ms']:.1f} ms"
        errors = (f"{error:.1%}" for error in results["logprob_error"].values())
        return cells | {"Log-probabilities' error: prefill, decode": ", ".join(errors)}

    columns = [column(results) for results in files]
    heading = ["Figure", *(results["model"].partition("/")[2] for results in files)]
    return [heading, *([name, *(own[name] for own in columns)] for name in columns[0])]


def slow_downs(files: list[Record]) -> Lines:
    """The times of the first half of the files over those of the second half."""
    half = len(files) // 2
    for results, baseline in zip(files[:half], files[half:], strict=True):
        for cell, other in zip(results["cells"], baseline["cells"], strict=True):
            cell["ratio"] = cell["ours"]["us"] / other["ours"]["us"]
    return layers(lambda cell: f"{cell['ratio']:.2f}", files[:half])


KINDS: dict[str, Callable[[list[Record]], Lines]] = {
    "times": functools.partial(layers, time),
    "speed-ups": functools.partial(layers, speed_up),
    "plugin": functools.partial(layers, plugins_speed_up),
    "costs": functools.partial(layers, lambda cell: f"{peers_ratio(cell):.2f}"),
    "serving": serving,
    "slow-downs": slow_downs,
    "budget": budget,
}


def table(kind: str, patterns: list[str]) -> str:
    paths = (path for pattern in patterns for path in sorted(RESULTS.glob(pattern)))
    heading, *rows = KINDS[kind]([json.loads(path.read_bytes()) for path in paths])
    rule = ["---", *("--:" for _ in heading[1:])]
    return "".join(f"| {' | '.join(line)} |\n" for line in (heading, rule, *rows))


def with_tables(page: str) -> str:
    return re.sub(
        r"(<!-- ([\w-]+): (.*) -->\n)(?:\|.*\n)*",
        lambda match: match[1] + table(match[2], match[3].split()),
        page,
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
