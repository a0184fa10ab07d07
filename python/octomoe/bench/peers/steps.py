"""The steps round a peer's two GEMMs, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch.nn import functional

import octomoe as om

FP8 = torch.float8_e4m3fn


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def quantize_rows(rows: torch.Tensor, like: om.Weight) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 codes, with the scales that engines pair with that weight's: by block, row or tensor."""
    assert like.scale is not None
    if like.scale.dim() == 1:
        scale = rows.abs().max().float().clamp(min=1e-30).view(1) / torch.finfo(FP8).max
        return (rows / scale).to(FP8), scale
    weight = om.quantize(rows[None], block=(1, like.block[1] if like.block else rows.shape[1]))
    assert weight.scale is not None
    return weight.data[0], weight.scale[0]


class SortedSlots(NamedTuple):
    """The local slots in expert order, with each expert's rows padded to whole blocks."""

    slots: torch.Tensor  #: For each row; the number of slots in the padding.
    block_experts: torch.Tensor
    counts: torch.Tensor  #: For each expert.


def sort_slots(ids: torch.Tensor, held: int, block: int, least_blocks: int = 0) -> SortedSlots:
    experts, slots = ids.flatten().long().sort(stable=True)
    experts, slots = experts[experts < held], slots[experts < held]
    counts = experts.bincount(minlength=held)
    blocks = ((counts + block - 1) // block).clamp(min=least_blocks)
    blocks[0] += blocks.sum() == 0  # Not every kernel can be launched on nothing.
    padding = blocks * block - counts
    rows = torch.arange(len(slots), device=ids.device) + (padding.cumsum(0) - padding)[experts]
    padded = slots.new_full((int(blocks.sum()) * block,), ids.numel())
    padded[rows] = slots
    return SortedSlots(padded.int(), torch.repeat_interleave(blocks).int(), counts.int())
