"""Choosing the experts that fit a GPU memory budget, and building a Hybrid round them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe._subset import places_of
from octomoe.experts import Experts
from octomoe.hybrid import slices
from octomoe.hybrid.experts import Hybrid
from octomoe.hybrid.pinned import host_empty


def check_budget(call: str, gpu_bytes: object, counts: object) -> None:
    if gpu_bytes is None and counts is not None:
        raise ValueError(f"{call}: counts was given, but it needs gpu_bytes.")
    if gpu_bytes is not None and arguments.integer(call, "gpu_bytes", gpu_bytes) < 0:
        raise ValueError(f"{call}: gpu_bytes is {gpu_bytes}, but must be 0 or more.")


def checked_counts(call: str, counts: object, *shape: int) -> Tensor:
    """On the host. With none, all are equal."""
    if counts is None:
        return torch.zeros(shape, device="cpu")
    try:
        is_rows = isinstance(counts, list | tuple) and all(
            isinstance(row, Tensor) for row in counts
        )
        given: Any = counts
        uses = torch.as_tensor(torch.stack(given) if is_rows else given, device="cpu").double()
    except (TypeError, ValueError, RuntimeError):
        raise arguments.wrong_type(call, "counts", counts, f"{list(shape)} numbers") from None
    if uses.shape != shape:
        raise ValueError(f"{call}: counts has shape {list(uses.shape)}, but must be {list(shape)}.")
    if not (uses >= 0).all():
        raise ValueError(f"{call}: counts has {uses.min()}, but each must be 0 or more.")
    return uses


def choose(layers: Sequence[tuple[int, int]], gpu_bytes: int, counts: Tensor) -> list[list[int]]:
    """Each layer's experts for the GPU, rising: the most used, and among equals evenly.

    Args:
        layers: For each, the number of its experts and the bytes of one.
        counts: `[layers, experts]`.
    """
    uses = counts.tolist()
    candidates = sorted(
        (-uses[layer][expert], expert, layer)
        for layer, (experts, _) in enumerate(layers)
        for expert in range(experts)
    )
    chosen: list[list[int]] = [[] for _ in layers]
    for _, expert, layer in candidates:
        if layers[layer][1] <= gpu_bytes:
            gpu_bytes -= layers[layer][1]
            chosen[layer].append(expert)
    return [sorted(experts) for experts in chosen]


def build(
    gather: Callable[..., Experts],
    held: Sequence[int],
    resident: Sequence[int],
    total: int,
    device: torch.device,
) -> Hybrid:
    """`gather(ids, allocate, **options)` makes an Experts of those of `held`, which are global."""

    def side(ids: Sequence[int], where: torch.device, allocate: slices.Allocate) -> Experts:
        places = dict(zip(ids, range(len(ids)), strict=True))
        return gather(ids, allocate, expert_map=slices.table_of(places, total, where))

    gpu = side(resident, device, slices.allocating_on(device)) if resident else None
    with torch.cuda.device(device if device.type == "cuda" else -1):  # Pinning needs a context.
        return Hybrid(gpu, side(sorted({*held} - {*resident}), torch.device("cpu"), host_empty))


def split(experts: Experts, resident: Sequence[int]) -> Experts | Hybrid:
    """Copies of a whole layer's experts, of which the resident ones keep their device."""

    def gather(ids: Sequence[int], allocate: slices.Allocate, **options: Any) -> Experts:
        part = slices.empty_like(experts, len(ids), allocate, **options)
        slices.copy_into(part, experts, ids, wait=True)
        return part

    total, device = len(experts.down.data), experts.down.data.device
    if len(resident) == total:
        return experts
    return build(gather, range(total), resident, total, device)


def join(hybrid: Hybrid) -> Experts:
    """What `split` took apart, on the CPU."""
    total = sum(len(side.down.data) for side in hybrid.sides)
    host = slices.allocating_on(torch.device("cpu"))
    whole = slices.empty_like(hybrid.cpu_experts, total, host, expert_map=None)
    for side in hybrid.sides:
        pairs = zip(slices.expert_tensors(whole), slices.expert_tensors(side), strict=True)
        places = places_of(side)
        for target, source in pairs:
            for expert, place in places.items():
                target[expert] = source[place]
    return whole
