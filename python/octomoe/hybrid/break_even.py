"""From how many rows an expert is quicker to copy to the GPU than to run on the host.

That depends on the bus, the cores and the memory, so it is timed, once in a process for each kind
of expert. The host's time is a line in the rows, and the stream's hardly depends on them.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from octomoe._call import Inputs
from octomoe._subset import held_ids
from octomoe.experts import Experts
from octomoe.hybrid import slices

#: With fewer rows for each expert than this, a batch is not considered for streaming.
FEW_ROWS = 4
_MANY_ROWS = 96
_TOP_K = 4
#: Enough experts to outgrow the host's caches.
_SAMPLE_BYTES = 512 << 20
_RUNS = 3

Call = Callable[[Tensor, Tensor, Tensor], object]

_known: dict[object, float] = {}


def break_even_rows(
    experts: Experts, device: torch.device, alone: Callable[[bool], Call], threads: int | None
) -> float:
    """`alone(stream)` runs these experts and no others."""
    data, size = experts.down.data, slices.expert_bytes(experts)
    count = min(len(data), -(-_SAMPLE_BYTES // size))
    kind = (
        experts.down.format,
        experts.down.shape[1:],
        size,
        experts.precision,
        count.bit_length(),
        threads,
    )
    key = (device, kind, device.type == "cuda" and data.is_pinned())
    if key not in _known:
        sample = torch.tensor(held_ids(experts)[:count], device=device)
        few, many, streamed = (
            _seconds(alone(stream), _inputs(sample, rows, data.shape[1]))
            for rows, stream in ((FEW_ROWS, False), (_MANY_ROWS, False), (_MANY_ROWS, True))
        )
        _known.setdefault(key, crossing(few, many, streamed))
    return _known[key]


def crossing(few: float, many: float, streamed: float) -> float:
    """Where the line through the host's two times reaches the stream's."""
    if streamed <= few:
        return 0
    if many <= few:
        return math.inf
    return FEW_ROWS + (_MANY_ROWS - FEW_ROWS) * (streamed - few) / (many - few)


def _inputs(sample: Tensor, rows: int, hidden: int) -> Inputs:
    ids, device = sample.repeat(rows).view(-1, _TOP_K), sample.device
    own = torch.Generator(device)  # The program's random numbers stay as they were.
    x = torch.randn(len(ids), hidden, generator=own, dtype=torch.bfloat16, device=device)
    return x, ids, torch.ones_like(ids, dtype=torch.float32)


def _seconds(call: Call, inputs: Inputs) -> float:
    def now() -> float:
        if inputs[0].is_cuda:
            torch.cuda.current_stream(inputs[0].device).synchronize()
        return time.perf_counter()

    def once() -> float:
        start = now()
        call(*inputs)
        return now() - start

    return min(once() for _ in range(_RUNS))
