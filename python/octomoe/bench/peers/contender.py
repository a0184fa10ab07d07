"""What the benchmark times: ours or a peer's, a whole layer or only its GEMMs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from octomoe.bench.data import Inputs

#: From x, ids and weights.
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Run(NamedTuple):
    timed: Callable[[], object]
    result: Callable[[], torch.Tensor]  #: The whole layer's, by way of what is timed.


#: Makes a batch ready for the nth call, which uses the nth copy of the weights.
Setting = Callable[[int, Inputs], Run]


class Contender(NamedTuple):
    name: str
    #: The settings to try for a batch like this one, from logits or not. The fastest counts.
    settings: Callable[[Inputs, bool], Sequence[Setting]]
    gemms_only: bool = False


def _route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A renormalised softmax is the softmax of the chosen logits."""
    chosen, ids = logits.topk(top_k)
    return ids.int(), chosen.softmax(dim=-1)


def whole_layer(name: str, copies: Sequence[Layer]) -> Contender:
    """A peer that takes ids. From logits, PyTorch's top-k comes first."""

    def prepare(from_logits: bool, call: int, batch: Inputs) -> Run:
        def run() -> torch.Tensor:
            routing = _route(batch.logits, batch.ids.shape[1]) if from_logits else batch[1:3]
            return copies[call % len(copies)](batch.x, *routing)

        return Run(run, run)

    return Contender(name, lambda _, from_logits: [functools.partial(prepare, from_logits)])
