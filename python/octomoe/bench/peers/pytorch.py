"""The same layer in PyTorch's own operators. Each keeps weights in the form that suits it best."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import torch
from torch.nn import functional

import octomoe as om
from octomoe._nests import map_tensors
from octomoe.bench import machine
from octomoe.bench.data import stacked_weights
from octomoe.bench.peers.contender import Contender, Layer, whole_layer
from octomoe.bench.shapes import Shape

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _bf16(weight: om.Weight) -> torch.Tensor:
    if weight.format == "bf16":
        return weight.data
    if (size := 2 * math.prod(weight.shape)) > machine.free_bytes(weight.data.device) / 2:
        raise MemoryError(f"its {size / 1e9:,.1f} GB of BF16 weights would not leave enough memory")
    values = weight.data.new_empty(weight.shape, dtype=torch.bfloat16)
    for expert, target in enumerate(values):
        target.copy_(map_tensors(weight, itemgetter(slice(expert, expert + 1))).dequantize()[0])
    return values


def expert_loop(experts: om.Experts) -> Layer:
    """One pair of BF16 matrix products for each expert in use."""
    gate_up, down = map(_bf16, stacked_weights(experts))

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids[ids < len(down)].unique().tolist():
            tokens, ks = torch.where(ids == expert)
            h = swiglu(functional.linear(x[tokens], gate_up[expert]))
            out.index_add_(
                0, tokens, functional.linear(h, down[expert]) * weights[tokens, ks, None]
            )
        return out.to(x.dtype)

    return layer


def _grouped(experts: om.Experts, product_with: Callable[[om.Weight], Product]) -> Layer:
    gate_up, down = map(product_with, stacked_weights(experts))
    held = len(experts.down.data)
    bounds = torch.arange(1, held + 1, dtype=torch.int32, device=experts.down.data.device)

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, bounds, out_int32=True)
        rows = down(swiglu(gate_up(x[order // ids.shape[1]], ends)), ends)
        slots = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)
        if experts.num_experts != held:
            slots.masked_fill_((ids >= held)[..., None], 0)
        return (weights.to(x.dtype)[:, None] @ slots)[:, 0]

    return layer


def grouped_mm(experts: om.Experts) -> Layer:
    """Sorted rows through the BF16 grouped GEMM."""

    def product_with(weight: om.Weight) -> Product:
        matrix = _bf16(weight).transpose(1, 2)
        return lambda rows, ends: functional.grouped_mm(rows, matrix, offs=ends)

    return _grouped(experts, product_with)


def scaled_grouped_mm(experts: om.Experts) -> Layer:
    """Sorted rows through the FP8 grouped GEMM, which on Hopper takes one scale for each row."""

    def product_with(weight: om.Weight) -> Product:
        matrix = om.quantize(_bf16(weight), block=None)
        data, scale = matrix.data.transpose(1, 2), matrix.scale
        assert scale is not None

        def product(rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
            largest = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
            row_scale = largest.float().clamp(min=1e-30) / torch.finfo(data.dtype).max
            codes = torch.div(rows, row_scale, out=torch.empty_like(rows)).to(data.dtype)
            return torch._scaled_grouped_mm(
                codes, data, row_scale[:, 0], scale, ends, out_dtype=rows.dtype, use_fast_accum=True
            )

        return product

    return _grouped(experts, product_with)


def contenders(copies: Sequence[om.Experts], shape: Shape) -> list[Contender]:
    if shape.gpt_oss:  # These have neither biases nor its activation.
        return []
    held, hidden, intermediate = copies[0].down.shape
    if not copies[0].down.data.is_cuda:
        # Half as many copies of BF16 weights are as many bytes.
        return [whole_layer("expert_loop", [expert_loop(copy) for copy in copies[::2]])]
    if hidden % 16 or intermediate % 16 or held >= 1024:  # Which the grouped GEMMs refuse.
        return []
    makers = (grouped_mm, scaled_grouped_mm) if shape.format == "fp8" else (grouped_mm,)
    return [whole_layer(make.__name__, list(map(make, copies))) for make in makers]
