"""vLLM: its CPU kernel, or on a GPU its whole layer on each back end that takes the weights."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch

import octomoe as om
from octomoe.bench.data import Inputs
from octomoe.bench.peers import packed_cpu
from octomoe.bench.peers.contender import Contender, left_out_on_error
from octomoe.bench.shapes import Shape
from octomoe.weight import FOUR_BIT

#: Its own choice, those for Hopper, and our plugin.
BACKENDS = (
    "auto",
    "triton",
    "deep_gemm",
    "cutlass",
    "flashinfer_cutlass",
    "flashinfer_cutedsl",
    "humming",
    "marlin",
    "octomoe",
)

_HUMMING_INPUTS = "VLLM_HUMMING_INPUT_QUANT_CONFIG"


@contextlib.contextmanager
def _humming_inputs(*, in_fp8: bool) -> Iterator[None]:
    """vLLM reads the variable both when it makes a layer and when it calls one."""
    before = os.environ.pop(_HUMMING_INPUTS, None)
    if in_fp8:
        os.environ[_HUMMING_INPUTS] = '{"dtype": "float8e4m3"}'
    try:
        yield
    finally:
        os.environ.pop(_HUMMING_INPUTS, None)
        if before is not None:
            os.environ[_HUMMING_INPUTS] = before


def imported(module: str = f"{__name__}_layer") -> ModuleType:
    """By default that of its GPU layer, which imports most of vLLM."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # Our results go to stdout.
    return importlib.import_module(module)


def _on(backend: str, copies: Sequence[om.Experts], shape: Shape, *, in_fp8: bool) -> Contender:
    with _humming_inputs(in_fp8=in_fp8):
        layers = [imported().Layer(copy, shape, backend) for copy in copies]

    def run(call: int, batch: Inputs, from_logits: bool) -> torch.Tensor:
        layer = layers[call % len(layers)]
        with _humming_inputs(in_fp8=in_fp8):
            result: torch.Tensor = (
                layer.from_ids(*batch[:3])
                if layer.takes_ids and not from_logits
                else layer.from_logits(batch.x, batch.logits)
            )
        return result

    chosen = f" ({layers[0].kernel})" if backend == "auto" else ""
    return Contender(f"vllm {backend}{chosen}{' a8' * in_fp8}", run)


def contenders(
    copies: Sequence[om.Experts], shape: Shape, backends: Sequence[str] = ()
) -> list[Contender]:
    """Four-bit weights get activations as wide as ours may be. Only Humming has 8-bit ones."""
    if not copies[0].down.data.is_cuda:
        imported("vllm._custom_ops")  # Loads the kernels that this CPU can run.
        return [packed_cpu.contender("vllm", torch.ops._C, copies)]
    in_fp8 = shape.format in FOUR_BIT and copies[0].precision in ("a8", "fast")
    found = []
    for backend in backends or BACKENDS:
        if backend == "humming" or not in_fp8:
            with left_out_on_error(f"vllm {backend}", shape.name):
                found.append(_on(backend, copies, shape, in_fp8=in_fp8))
    return found
