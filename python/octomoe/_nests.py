"""The tensors inside a Weight, an Experts, a Router or a tuple."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

#: The metadata of a field whose tensors stay where they are when their module moves.
STAYS = {"stays": True}


def parts_of(nest: object) -> dict[str, Any]:
    if isinstance(nest, tuple):
        return {str(index): part for index, part in enumerate(nest)}
    if dataclasses.is_dataclass(nest):
        return {
            field.name: getattr(nest, field.name)
            for field in dataclasses.fields(nest)
            if field.init
        }
    return {}


def named_tensors(nest: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with the path to it, as in `experts_down_scale`."""
    if isinstance(nest, torch.Tensor):
        yield name, nest
    for key, part in parts_of(nest).items():
        yield from named_tensors(part, f"{name}_{key}")


def staying_paths(nest: object, name: str) -> Iterator[str]:
    """Those of the tensors in its fields that are marked STAYS."""
    for field in dataclasses.fields(nest) if dataclasses.is_dataclass(nest) else ():
        if field.metadata == STAYS:
            part = getattr(nest, field.name)
            yield from (path for path, _ in named_tensors(part, f"{name}_{field.name}"))


def map_tensors(nest: T, change: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """The same, with change(tensor) in place of each."""
    rebuilt: Any = nest
    parts = {key: map_tensors(part, change) for key, part in parts_of(nest).items()}
    if isinstance(nest, torch.Tensor):
        rebuilt = change(nest)
    elif isinstance(nest, tuple):
        rebuilt = tuple(parts.values())
    elif parts:
        rebuilt = type(nest)(**parts)
    result: T = rebuilt
    return result
