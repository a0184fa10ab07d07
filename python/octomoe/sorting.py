"""Putting slots in expert order, for callers that bring their own grouped GEMM."""

from typing import NamedTuple

import torch

from octomoe import _arguments as arguments
from octomoe import _native, _workspace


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
    length, scratch_bytes = _native.sort_sizes(ids.numel(), num_experts, align)
    result = Sorted(
        *(ids.new_empty(size, dtype=torch.int32) for size in (length, num_experts, num_experts))
    )
    scratch = _workspace.take(ids, scratch_bytes)
    _native.sort((ids.contiguous(), *result, scratch), num_experts, align)
    return result
