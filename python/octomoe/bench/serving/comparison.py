"""Starting the engine once for each back end, each time in a process of its own."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

_LAYERS = "num_hidden_layers"
_LOG_LINES = 30


@dataclass(frozen=True)
class Figures:
    kernels: dict[str, int]  #: The number of MoE layers on each of the engine's classes or ours.
    decode_ms: dict[str, float]  #: One step, for each batch size.
    prefill_ms: float
    start_s: float
    kv_cache_bytes: int


@dataclass(frozen=True)
class Comparison:
    machine: dict[str, str | int]
    model: str
    layers: int | None
    engine: Figures
    octomoe: Figures

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(document, indent=1) + "\n"


def write_model(files: Files, layers: int | None, folder: Path) -> None:
    """Writes the configuration alone, cut to the first `layers` layers."""
    config = files.json("config.json")
    config.pop("auto_map", None)  # No code of the model's is fetched or run.
    if layers is not None:
        text = config.get("text_config")
        _cut(text if isinstance(text, dict) else config, layers, files.name)
    documents = {"config.json": config}
    if files.has(name := "hf_quant_config.json"):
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


def compare(
    files: Files,
    layers: int | None,
    batches: Sequence[int],
    machine: dict[str, str | int],
    report: Callable[[str], None],
) -> Comparison:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(files, layers, folder)
        report("Starting vLLM on octomoe. Each of the two runs takes some minutes.")
        ours = _run(folder, "octomoe", batches)
        report("Starting vLLM on its own back end.")
        return Comparison(machine, files.name, layers, _run(folder, "auto", batches), ours)


def _run(folder: Path, backend: str, batches: Sequence[int]) -> Figures:
    result = folder / "figures.json"
    worker = [sys.executable, "-m", f"{__package__}.vllm", str(folder), backend, str(result)]
    caches = {name: str(folder / backend / name) for name in _CACHES}
    # It would spend minutes compiling dense kernels for batch sizes that never come.
    warm_up = {"VLLM_DEEP_GEMM_WARMUP": "skip"}
    run = subprocess.run(
        [*worker, *map(str, batches)],
        env=os.environ | ENVIRONMENT | caches | warm_up,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if run.returncode != 0:
        end = "\n".join(run.stdout.splitlines()[-_LOG_LINES:])
        raise ValueError(
            f"vLLM failed with --moe-backend {backend}. If the model does not fit, pass --layers. "
            f"Its log ends:\n{end}"
        )
    return Figures(**json.loads(result.read_bytes()))
