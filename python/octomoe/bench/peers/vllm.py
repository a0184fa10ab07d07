"""vLLM: its CPU kernel, or on a GPU its whole layer on each back end that takes the weights."""

import importlib
from collections.abc import Sequence

import torch

import octomoe as om
from octomoe.bench.data import Inputs
from octomoe.bench.peers import packed_cpu
from octomoe.bench.peers.contender import Contender, left_out_on_error
from octomoe.bench.shapes import Shape

#: Those for Hopper, and our plugin.
BACKENDS = (
    "triton",
    "deep_gemm",
    "cutlass",
    "flashinfer_cutlass",
    "flashinfer_cutedsl",
    "humming",
    "marlin",
    "octomoe",
)


def _on(backend: str, copies: Sequence[om.Experts], shape: Shape) -> Contender:
    from octomoe.bench.peers.vllm_layer import Layer  # It imports most of vLLM.

    layers = [Layer(copy, shape, backend) for copy in copies]

    def run(call: int, batch: Inputs, from_logits: bool) -> torch.Tensor:
        layer = layers[call % len(layers)]
        if from_logits:
            return layer.from_logits(batch.x, batch.logits)
        return layer.from_ids(*batch[:3])

    return Contender(f"vllm {backend}", run)


def contenders(copies: Sequence[om.Experts], shape: Shape) -> list[Contender]:
    if not copies[0].down.data.is_cuda:
        importlib.import_module("vllm._custom_ops")  # Loads the kernels that this CPU can run.
        return [packed_cpu.contender("vllm", torch.ops._C, copies)]
    found = []
    for backend in BACKENDS:
        with left_out_on_error(f"vllm {backend}", shape.name):
            found.append(_on(backend, copies, shape))
    return found
