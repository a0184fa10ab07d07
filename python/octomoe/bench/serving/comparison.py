"""Starting the engine once for each back end, each time in a process of its own."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octomoe.bench import quantization
from octomoe.checkpoint.files import Files

FORMAT = "octomoe-serving-bench"
VERSION = 1
BATCHES = (1, 4, 16, 64, 256)

#: Prefill is of this many prompts, of this many tokens each, in one step.
PREFILL = (2, 4096)

#: The engine stays on loopback, reports no usage, and runs in the process that times it.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OCTOMOE_VLLM": "0",
}

#: Each run has empty ones of its own, so that neither starts faster for coming second.
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "DG_JIT_CACHE_DIR")

#: For two engines on one GPU. With a size for the KV cache, the share is only checked to be free.
_SHARING = {"kv_cache_memory_bytes": 8 << 30, "gpu_memory_utilization": 0.1}

_WORKER = (sys.executable, "-m", f"{__package__}.vllm")
_POLL_S = 0.2
_LAYERS = "num_hidden_layers"
_LOG_LINES = 30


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
            runs = [_Run(stack, folder, backend, batches, quick=quick) for backend in backends]
            while [run for run in runs if not run.has_started()]:  # Each may have failed.
                time.sleep(_POLL_S)
            figures |= {run.backend: run.measure() for run in runs}
        return Comparison(machine, files.name, layers, figures["auto"], figures["octomoe"], format)


class _Run:
    """A process with the engine. `stack` ends it, if it is still there."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: Path,
        backend: str,
        batches: Sequence[int],
        *,
        quick: bool,
    ) -> None:
        self.backend, self._quick = backend, quick
        own = folder / backend
        own.mkdir()
        self._result, self._log = own / "figures.json", own / "log"
        options = json.dumps(_SHARING if quick else {})
        caches = {} if quick else {name: str(own / name) for name in _CACHES}
        # It would spend minutes compiling dense kernels for batch sizes that never come.
        warm_up = {"VLLM_DEEP_GEMM_WARMUP": "skip"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*_WORKER, str(folder), backend, str(self._result), options, *map(str, batches)],
                env=os.environ | ENVIRONMENT | caches | warm_up,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def has_started(self) -> bool:
        if self._process.poll() is not None:
            raise self._failure()
        return self._result.exists()

    def measure(self) -> Figures:
        self._process.communicate(b"\n")
        if self._process.returncode != 0:
            raise self._failure()
        figures = Figures(**json.loads(self._result.read_bytes()))
        if self._quick:  # The other engine and the caches had their say in these.
            return dataclasses.replace(figures, start_s=None, kv_cache_bytes=None)
        return figures

    def _failure(self) -> ValueError:
        end = "\n".join(self._log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:])
        return ValueError(
            f"vLLM failed with --moe-backend {self.backend}. If the model does not fit, pass "
            f"--layers. Its log ends:\n{end}"
        )
