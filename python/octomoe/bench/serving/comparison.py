"""Starting the engine once for each back end, each time in a process of its own."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octomoe.bench import quantization
from octomoe.bench.serving.runs import SHARING, Run, measure_in_turn
from octomoe.checkpoint.files import Files

FORMAT = "octomoe-serving-bench"
VERSION = 1
BATCHES = (1, 4, 16, 64, 256)

#: Prefill is of this many prompts, of this many tokens each, in one step.
PREFILL = (2, 4096)

#: Each run has empty ones of its own, so that neither starts faster for coming second.
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "DG_JIT_CACHE_DIR")

_WORKER = (sys.executable, "-m", f"{__package__}.vllm")
_LAYERS = "num_hidden_layers"


@dataclass(frozen=True)
class Figures:
    kernels: dict[str, int]  #: The number of MoE layers on each of the engine's classes or ours.
    decode_ms: dict[str, float]  #: One step, for each batch size.
    prefill_ms: float
    start_s: float | None  #: These two are None where the engines shared the GPU.
    kv_cache_bytes: int | None


@dataclass(frozen=True)
class Comparison:
    machine: dict[str, str | int]
    model: str
    layers: int | None
    engine: Figures
    octomoe: Figures
    experts_format: str | None = None  #: If it is not the model's own.

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(document, indent=1) + "\n"


def write_model(files: Files, layers: int | None, folder: Path, format: str | None = None) -> None:
    """Writes the configuration alone, cut to the first `layers` layers.

    With a `format`, the routed experts are in that, and the rest of the model is unquantised.
    """
    config = files.json("config.json")
    config.pop("auto_map", None)  # No code of the model's is fetched or run.
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if layers is not None:
        _cut(text, layers, files.name)
    documents = {"config.json": config}
    if format is not None:
        config["quantization_config"] = text["quantization_config"] = quantization.four_bit(format)
    elif files.has(name := "hf_quant_config.json"):
        documents[name] = files.json(name)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document), encoding="utf-8")


def _cut(config: dict[str, Any], layers: int, model: str) -> None:
    whole = config.get(_LAYERS)
    if type(whole) is not int:
        raise ValueError(f"layers was given, but {model} has no {_LAYERS} in its config.json.")
    if not 1 <= layers <= whole:
        raise ValueError(f"layers is {layers}, but must be from 1 to the {whole} of {model}.")
    for key, value in config.items():
        if isinstance(value, list) and len(value) == whole and "layer" in key:
            config[key] = value[:layers]
    config[_LAYERS] = layers


def kernel_of(layer: Any) -> str:
    """The class that runs one of vLLM's `RoutedExperts`, or "octomoe"."""
    method = layer.quant_method
    kind = type(method.moe_kernel.fused_experts if method.moe_kernel else method)
    return "octomoe" if kind.__module__.startswith("octomoe.") else kind.__name__


def compare(
    files: Files,
    layers: int | None,
    batches: Sequence[int],
    machine: dict[str, str | int],
    report: Callable[[str], None],
    *,
    format: str | None = None,
    quick: bool = False,
) -> Comparison:
    """With `quick` both engines start at once, and are then timed in turn."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        write_model(files, layers, folder, format)
        figures: dict[str, Figures] = {}
        for backends in [("octomoe", "auto")] if quick else [("octomoe",), ("auto",)]:
            report(f"Starting vLLM with --moe-backend {' and '.join(backends)}. It takes minutes.")
            runs = [_start(stack, folder, backend, batches, quick=quick) for backend in backends]
            for backend, found in measure_in_turn(runs).items():
                # With `quick`, the other engine and the caches had their say in these.
                shared: dict[str, Any] = {"start_s": None, "kv_cache_bytes": None} if quick else {}
                figures[backend] = Figures(**found | shared)
        return Comparison(machine, files.name, layers, figures["auto"], figures["octomoe"], format)


def _start(
    stack: contextlib.ExitStack, folder: Path, backend: str, batches: Sequence[int], *, quick: bool
) -> Run:
    return Run(
        stack,
        _WORKER,
        folder,
        backend,
        batches,
        options=SHARING if quick else {},
        environment={} if quick else {name: str(folder / backend / name) for name in _CACHES},
        failure=f"vLLM failed with --moe-backend {backend}.",
    )
