"""`octomoe bench MODEL --engine vllm`: a whole model, with and without us."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from octomoe._files import write_whole
from octomoe.bench import machine, quantization
from octomoe.bench.peers import installed
from octomoe.bench.serving import budget
from octomoe.bench.serving.comparison import BATCHES, PREFILL, Comparison, Figures, compare
from octomoe.checkpoint.files import Files
from octomoe.cli import options
from octomoe.integrations import _budget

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
    gpu_bytes = _budget.gpu_bytes()
    usual = BATCHES if gpu_bytes is None else budget.BATCHES
    batches = usual if tokens is None else options.parse_tokens(tokens)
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
    given = (files, layers, batches, described, report)
    result: Comparison | budget.Comparison
    if gpu_bytes is None:
        result = compare(*given, format=format, quick=quick)
        shown = table(result)
    else:
        result = budget.compare(*given, gpu_bytes=gpu_bytes, format=format, quick=quick)
        shown = budget_table(result)
    if output is not None:
        write_whole(output, result.to_json().encode())
    if as_json:
        typer.echo(result.to_json(), nl=False)
    else:
        Console(markup=False, emoji=False, width=130).print(shown)


def table(result: Comparison) -> Table:
    def rows(figures: Figures) -> dict[str, float]:
        decode = figures.decode_ms.items()
        known = {f"decode step, batch {batch}, ms": time for batch, time in decode}
        known[f"prefill of {math.prod(PREFILL):,} tokens, ms"] = figures.prefill_ms
        if figures.start_s is not None and figures.kv_cache_bytes is not None:
            known["start-up, s"] = figures.start_s
            known["KV cache, GiB"] = figures.kv_cache_bytes / 2**30
        return known

    shown = _table(result.machine, "vLLM", "with octomoe", "change")
    shown.add_row("MoE layers", _kernels(result.engine), _kernels(result.octomoe))
    ours = rows(result.octomoe)
    for name, own in rows(result.engine).items():
        shown.add_row(name, f"{own:,.2f}", f"{ours[name]:,.2f}", f"{ours[name] / own - 1:+.1%}")
    return shown


def budget_table(result: budget.Comparison) -> Table:
    ours, whole, theirs, host = result.budget, result.all_gpu, result.cpu_offload, result.host
    columns = ("all on the GPU", f"budget of {result.gpu_bytes / 2**30:,.1f} GiB")
    shown = _table(result.machine, *columns, "--cpu-offload-gb", "speed-up")

    def add(name: str, value: Callable[[budget.Figures], float], *, is_time: bool = True) -> None:
        cells = [f"{value(run):,.2f}" if run else "does not fit" for run in (whole, ours, theirs)]
        shown.add_row(name, *cells, f"{value(theirs) / value(ours):.2f}x" * is_time)

    shown.add_row("MoE layers", *(_kernels(run) if run else "" for run in (whole, ours, theirs)))
    add("weights on the GPU, GiB", lambda run: run.gpu_weight_bytes / 2**30, is_time=False)
    for batch in ours.decode_ms:
        add(f"decode step, batch {batch}, ms", functools.partial(_decode_ms, batch))
    add(f"prefill of {math.prod(PREFILL):,} tokens, ms", lambda run: run.prefill_ms)
    shown.add_section()
    shown.add_row("batch 1: experts on the host", "", f"{host.share:.0%}")
    shown.add_row(f"  time for {host.threads} threads to read them, ms", "", f"{host.read_ms:,.2f}")
    if whole is not None:
        bound = host.read_ms + whole.decode_ms["1"]
        shown.add_row("  step over that plus all-GPU's", "", f"{ours.decode_ms['1'] / bound:.2f}x")
    for phase, error in (result.logprob_error or {}).items():
        shown.add_row(f"log-probabilities' error, {phase}", "", f"{error:.1%}")
    return shown


def _decode_ms(batch: str, figures: budget.Figures) -> float:
    return figures.decode_ms[batch]


def _kernels(figures: Figures | budget.Figures) -> str:
    return ", ".join(f"{count} on {name}" for name, count in figures.kernels.items()) or "none"


def _table(described: dict[str, str | int], *columns: str) -> Table:
    title = ", ".join(f"{key} {value}" for key, value in described.items())
    shown = Table("", *columns, title=title, box=box.SIMPLE_HEAD)
    for column in shown.columns[1:]:
        column.justify = "right"
    return shown
