"""Filling vLLM's caches of compiled kernels for several layers at once.

Its back ends compile at their first call, for each shape. One layer after another, that takes far
longer than the measurements, and leaves most cores idle.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from octomoe.bench import data, machine, peers
from octomoe.bench.peers import vllm
from octomoe.bench.peers.contender import left_out_on_error
from octomoe.bench.shapes import Shape

#: What a process takes on the GPU, in copies of its layer's weights and beside them.
_COPIES, _OTHER_BYTES = 3, 4 << 30


def warm_up(
    layers: Sequence[tuple[Shape, str]],
    tokens: Sequence[int],
    device: torch.device,
    backends: Sequence[str],
    *,
    from_logits: bool,
) -> None:
    """Calls each layer, which comes with our precision, on each back end, in other processes."""
    jobs = [(backend, *layer) for backend in backends for layer in layers]
    largest = max(shape.local_experts * shape.expert_bytes for shape, _ in layers)
    fitting = machine.free_bytes(device) // (_COPIES * largest + _OTHER_BYTES)
    workers = min(len(jobs), len(os.sched_getaffinity(0)) // 2, fitting)
    if workers < 2:
        return
    call = functools.partial(_call, tokens, device, from_logits)
    with (
        left_out_on_error("compiling side by side", "this run"),
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        results = pool.map(call, *zip(*jobs, strict=True))
        vllm.imported()  # Meanwhile, for that takes long too.
        list(results)


@torch.inference_mode()
def _call(
    tokens: Sequence[int],
    device: torch.device,
    from_logits: bool,
    backend: str,
    shape: Shape,
    precision: str,
) -> None:
    """What fails here fails again when it is measured, and is reported then."""
    warnings.simplefilter("ignore")
    torch.cuda.set_device(device)
    gc.collect()  # vLLM's layers, from the last call, are in cycles.
    copies = [data.random_experts(shape, device, precision)]
    for peer in peers.contenders(["vllm"], copies, shape, [backend]):
        with contextlib.suppress(Exception):
            for size in tokens:
                peer.run(0, data.random_inputs(shape, size, device), from_logits)
