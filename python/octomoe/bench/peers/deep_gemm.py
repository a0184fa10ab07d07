"""DeepGEMM's two grouped GEMMs alone, on rows that are already sorted and quantised."""

import functools
import importlib
from collections.abc import Callable, Sequence

import torch

import octomoe as om
from octomoe.bench.data import Inputs, stacked_weights
from octomoe.bench.peers.contender import Contender, Run, Setting
from octomoe.bench.peers.steps import quantize_rows, sort_slots, swiglu

_BLOCK = 128

#: The masked layout gives every expert the room of the busiest, so it is for small batches.
_MOST_MASKED_ROWS = 256


def _prepare(copies: Sequence[om.Experts], masked: bool, call: int, batch: Inputs) -> Run:
    library = importlib.import_module("deep_gemm")
    gate_up, down = stacked_weights(copies[call % len(copies)])
    held, (tokens, top_k) = len(down.data), batch.ids.shape
    order = sort_slots(batch.ids, held, _BLOCK)
    if masked:
        order = sort_slots(batch.ids, held, _BLOCK, int(order.block_experts.bincount().max()))
    live = order.slots < batch.ids.numel()
    # A hint, from which it picks its tiles.
    expected_rows = max(1, tokens * top_k // (copies[0].num_experts or held))

    def gemm(weight: om.Weight, rows: torch.Tensor) -> tuple[Callable[[], object], torch.Tensor]:
        out = rows.new_zeros(len(rows), weight.data.shape[1])
        tensors = (*quantize_rows(rows, weight), out)
        codes, scales, target = (t.unflatten(0, (held, -1)) if masked else t for t in tensors)
        inputs = (codes, library.get_mn_major_tma_aligned_tensor(scales))
        if masked:
            function, layout = library.fp8_m_grouped_gemm_nt_masked, [order.counts, expected_rows]
        else:
            function = library.m_grouped_fp8_gemm_nt_contiguous
            layout = [order.block_experts.repeat_interleave(_BLOCK).where(live, -1)]
        run = functools.partial(function, inputs, (weight.data, weight.scale), target, *layout)
        return run, out

    first, preactivations = gemm(gate_up, batch.x[order.slots // top_k % tokens])
    first()
    second, partials = gemm(down, swiglu(preactivations))

    def timed() -> None:
        first()
        second()

    def result() -> torch.Tensor:
        timed()
        slots = order.slots[live]
        weighted = partials[live] * batch.weights.flatten()[slots, None]
        return weighted.new_zeros(batch.x.shape).index_add_(0, slots // top_k, weighted)

    return Run(timed, result)


def contenders(copies: Sequence[om.Experts]) -> list[Contender]:
    down = copies[0].down
    if down.block != (_BLOCK, _BLOCK) or any(size % _BLOCK for size in down.data.shape[1:]):
        return []

    def settings(batch: Inputs, _: bool) -> list[Setting]:
        small = int(batch.ids.flatten().bincount().max()) <= _MOST_MASKED_ROWS
        return [functools.partial(_prepare, copies, masked) for masked in {False, small}]

    return [Contender("deep_gemm", settings, gemms_only=True)]
