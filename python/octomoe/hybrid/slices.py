"""Some of an Experts' experts, in other memory."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octomoe._nests import map_tensors, named_tensors
from octomoe.experts import Experts

#: From a shape and a dtype.
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


def allocating_on(device: torch.device) -> Allocate:
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


def _per_expert(experts: Experts) -> dict[str, Any]:
    """The arguments whose tensors have an entry for each expert."""
    return {name: getattr(experts, name) for name in ("gate_up", "down", "activation")}


def expert_tensors(experts: Experts) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tuple(_per_expert(experts).values()), "")]


def expert_bytes(experts: Experts) -> int:
    """Those of one."""
    return sum(tensor[0].nbytes for tensor in expert_tensors(experts))


def empty_like(experts: Experts, count: int, allocate: Allocate, **options: Any) -> Experts:
    """Room for `count` such experts."""
    parts = {
        name: map_tensors(part, lambda tensor: allocate((count, *tensor.shape[1:]), tensor.dtype))
        for name, part in _per_expert(experts).items()
    }
    return dataclasses.replace(experts, **{"first_expert": 0, **parts, **options})


def table_of(places: Mapping[int, int], total: int, device: torch.device) -> Tensor:
    """An `expert_map`, from the index of each global id that is held."""
    table = [places.get(expert, -1) for expert in range(total)]
    return torch.tensor(table, dtype=torch.int32, device=device)


def write_map(experts: Experts, places: Mapping[int, int]) -> None:
    """In place, for the graphs that read it."""
    table = experts.expert_map
    assert table is not None
    table.copy_(table_of(places, len(table), torch.device("cpu")))


def wait_for(experts: Experts) -> None:
    """Until their device has done all that it was given, on any stream."""
    if experts.down.data.is_cuda:
        torch.cuda.synchronize(experts.down.data.device)


def copy_into(target: Experts, source: Experts, chosen: Sequence[int], *, wait: bool) -> None:
    """The chosen experts become the target's first. Neighbours go in one copy."""
    pairs = list(zip(expert_tensors(target), expert_tensors(source), strict=True))
    for _, group in itertools.groupby(enumerate(chosen), lambda pair: pair[1] - pair[0]):
        run = list(group)
        (place, first), count = run[0], len(run)
        for into, tensor in pairs:
            part = tensor.detach()[first : first + count]
            into[place : place + count].copy_(part, non_blocking=not wait)
