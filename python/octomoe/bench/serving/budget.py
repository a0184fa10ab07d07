"""A model under `OCTOMOE_GPU_BYTES`, beside the same all on the GPU and with vLLM's offloading."""

import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octomoe.bench.serving.comparison import write_model
from octomoe.bench.serving.runs import SHARING, Run, measure_in_turn
from octomoe.checkpoint.files import Files

FORMAT = "octomoe-budget-bench"
VERSION = 1
BATCHES = (1, 4, 16)

BUDGET, ALL_GPU, CPU_OFFLOAD = "budget", "all_gpu", "cpu_offload"
#: In the model's folder. The run under the budget writes it, as soon as it has built the model.
EXPERT_BYTES = "expert_bytes.json"

_WORKER = (sys.executable, "-m", f"{__package__}.vllm_budget")
_WAYS = {
    BUDGET: "under the budget",
    ALL_GPU: "with every expert on the GPU",
    CPU_OFFLOAD: "with --cpu-offload-gb",
}
#: Of the GPU's memory, that weights may take in the run that has them all there.
_FITTING = 0.8


@dataclass(frozen=True)
class Figures:
    kernels: dict[str, int]  #: The number of MoE layers on each of the engine's classes or ours.
    decode_ms: dict[str, float]  #: One step, for each batch size.
    prefill_ms: float
    gpu_weight_bytes: int  #: Of the whole model.


@dataclass(frozen=True)
class Host:
    """The host's part under the budget, at a batch of one."""

    threads: int
    share: float  #: Of the experts that tokens chose.
    step_bytes: float
    read_ms: float  #: What its threads take to read that much, and do nothing with it.


@dataclass(frozen=True)
class Comparison:
    machine: dict[str, str | int]
    model: str
    layers: int | None
    experts_format: str | None
    gpu_bytes: int
    expert_bytes: int
    budget: Figures
    all_gpu: Figures | None  #: None if the model does not fit, and then so is `logprob_error`.
    cpu_offload: Figures
    host: Host
    #: For prefill and decode: the mean difference from `all_gpu`'s, over their deviation.
    logprob_error: dict[str, float] | None

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(document, indent=1) + "\n"


def compare(
    files: Files,
    layers: int | None,
    batches: Sequence[int],
    machine: dict[str, str | int],
    report: Callable[[str], None],
    *,
    gpu_bytes: int,
    format: str | None = None,
    quick: bool = False,
) -> Comparison:
    """With `quick` the engines start at once, and are then timed in turn."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        write_model(files, layers, folder, format)
        options = {"gpu_bytes": gpu_bytes, **(SHARING if quick else {})}
        environments = {
            BUDGET: {"OCTOMOE_GPU_BYTES": str(gpu_bytes)},
            # vLLM then pins the same memory itself, where PyTorch would round it up to twice that.
            CPU_OFFLOAD: {"VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY": "1"},
        }

        def measure(*ways: str) -> dict[str, dict[str, Any]]:
            report(
                f"Starting vLLM {', and '.join(map(_WAYS.__getitem__, ways))}. It takes minutes."
            )
            runs = [
                Run(
                    stack,
                    _WORKER,
                    folder,
                    way,
                    sorted({1, *batches}),
                    options=options,
                    environment=environments.get(way, {}),
                    failure=f"vLLM failed {_WAYS[way]}.",
                )
                for way in ways
            ]
            return measure_in_turn(runs)

        found = measure(*_WAYS) if quick else measure(BUDGET)
        ours, expert_bytes = found[BUDGET], json.loads((folder / EXPERT_BYTES).read_bytes())
        if not quick:
            whole = ours["gpu_weight_bytes"] - gpu_bytes + expert_bytes
            if whole <= _FITTING * ours["gpu_memory_bytes"]:
                found |= measure(ALL_GPU)
            found |= measure(CPU_OFFLOAD)
    return Comparison(
        machine,
        files.name,
        layers,
        format,
        gpu_bytes,
        expert_bytes,
        _figures(ours),
        _figures(found[ALL_GPU]) if ALL_GPU in found else None,
        _figures(found[CPU_OFFLOAD]),
        Host(**ours["host"]),
        _errors(ours["logprobs"], found[ALL_GPU]["logprobs"]) if ALL_GPU in found else None,
    )


def _figures(found: dict[str, Any]) -> Figures:
    return Figures(**{field.name: found[field.name] for field in dataclasses.fields(Figures)})


def _errors(ours: dict[str, list[float]], whole: dict[str, list[float]]) -> dict[str, float]:
    return {
        phase: statistics.fmean(abs(a - b) for a, b in zip(ours[phase], expected, strict=True))
        / statistics.pstdev(expected)
        for phase, expected in whole.items()
    }
