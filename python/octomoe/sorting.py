"""Putting slots in expert order, for callers that bring their own grouped GEMM."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from octomoe import _arguments as arguments
from octomoe import _native, _ops


class Sorted(NamedTuple):
    """All three are int32."""

    #: Each expert's slots (`token * top_k + k`) in rising order, and -1 everywhere else.
    #: Its length is the most that any ids can need.
    slots: torch.Tensor
    starts: torch.Tensor  #: `[num_experts]`: where each expert's slots start.
    counts: torch.Tensor  #: `[num_experts]`.


def sort(ids: torch.Tensor, num_experts: int, *, align: int = 1) -> Sorted:
    """Sorts the slots of `ids` (`[..., top_k]`, int32 or int64) by expert, on their own device.

    An id outside `range(num_experts)` is left out. Each start is a multiple of `align`.
    """
    arguments.tensor("sort", "ids", ids)
    num_experts = arguments.integer("sort", "num_experts", num_experts)
    align = arguments.integer("sort", "align", align)
    if torch.compiler.is_compiling():  # The library's formula, for a size that may be a symbol.
        length = (
            (ids.numel() + torch.sym_min(ids.numel(), num_experts) * (align - 1)) // align * align
        )
        fill: Callable[..., None] = torch.ops.octomoe.sort
    else:
        length, fill = _native.sort_sizes(ids.numel(), num_experts, align)[0], _ops.sort
    result = Sorted(
        *(ids.new_empty(size, dtype=torch.int32) for size in (length, num_experts, num_experts))
    )
    fill(ids, align, *result)
    return result
