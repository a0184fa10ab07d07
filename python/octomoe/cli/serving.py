"""`octomoe bench MODEL --engine vllm`: a whole model, with and without us."""

import functools
import math
from pathlib import Path

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from octomoe._files import write_whole
from octomoe.bench import machine, quantization
from octomoe.bench.peers import installed
from octomoe.bench.serving.comparison import BATCHES, PREFILL, Comparison, Figures, compare
from octomoe.checkpoint.files import Files
from octomoe.cli import options

_MOST_SEQUENCES = 4096


def bench_engine(
    engine: str,
    model: str | None,
    layers: int | None,
    tokens: str | None,
    output: Path | None,
    *,
    format: str | None,
    quick: bool,
    as_json: bool,
) -> None:
    if engine != "vllm":
        raise ValueError(f"engine is {engine!r}, but must be vllm.")
    if model is None:
        raise ValueError("--engine needs a model: a checkpoint's folder, or its name on the Hub.")
    batches = BATCHES if tokens is None else options.parse_tokens(tokens)
    if max(batches) > _MOST_SEQUENCES:
        raise ValueError(f"tokens is {tokens!r}, but with --engine each is at most 4096.")
    if format is not None:
        quantization.four_bit(format)  # Which refuses any other.
    files = Files(model)
    if obstacle := machine.gpu_obstacle(0):
        raise ValueError(f"--engine needs a GPU, but {obstacle}.")
    if engine not in (versions := installed("cuda")):
        raise ValueError("engine is 'vllm', but vLLM is not installed beside octomoe.")
    # It is not made current: a CUDA context here would take memory from the engine.
    described = {**machine.describe(torch.device("cuda", 0)), engine: versions[engine]}
    report = functools.partial(typer.echo, err=True)
    result = compare(files, layers, batches, described, report, format=format, quick=quick)
    if output is not None:
        write_whole(output, result.to_json().encode())
    if as_json:
        typer.echo(result.to_json(), nl=False)
    else:
        Console(markup=False, emoji=False, width=130).print(table(result))


def table(result: Comparison) -> Table:
    def rows(figures: Figures) -> dict[str, float]:
        decode = figures.decode_ms.items()
        known = {f"decode step, batch {batch}, ms": time for batch, time in decode}
        known[f"prefill of {math.prod(PREFILL):,} tokens, ms"] = figures.prefill_ms
        if figures.start_s is not None and figures.kv_cache_bytes is not None:
            known["start-up, s"] = figures.start_s
            known["KV cache, GiB"] = figures.kv_cache_bytes / 2**30
        return known

    def kernels(figures: Figures) -> str:
        return ", ".join(f"{count} on {name}" for name, count in figures.kernels.items()) or "none"

    title = ", ".join(f"{key} {value}" for key, value in result.machine.items())
    shown = Table("", "vLLM", "with octomoe", "change", title=title, box=box.SIMPLE_HEAD)
    for column in shown.columns[1:]:
        column.justify = "right"
    shown.add_row("MoE layers", kernels(result.engine), kernels(result.octomoe))
    ours = rows(result.octomoe)
    for name, own in rows(result.engine).items():
        shown.add_row(name, f"{own:,.2f}", f"{ours[name]:,.2f}", f"{ours[name] / own - 1:+.1%}")
    return shown
