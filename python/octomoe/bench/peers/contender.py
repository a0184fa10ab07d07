"""What the benchmark times: a whole layer, ours or a peer's."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

import octomoe as om
from octomoe.bench.data import Inputs

#: From x, ids and weights.
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Contender(NamedTuple):
    name: str
    #: Makes the nth call, which uses the nth copy of the weights, from a batch's logits or its ids.
    run: Callable[[int, Inputs, bool], torch.Tensor]


@contextlib.contextmanager
def left_out_on_error(name: str, where: str) -> Iterator[None]:
    """Another library's refusal must not end the whole run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{name} is left out of {where}: {error!r}", stacklevel=3)


def ours(name: str, copies: Sequence[om.Experts], top_k: int) -> Contender:
    router = om.Router(top_k)

    def run(call: int, batch: Inputs, from_logits: bool) -> torch.Tensor:
        layer = copies[call % len(copies)]
        return om.moe(batch.x, batch.logits, router, layer) if from_logits else layer(*batch[:3])

    return Contender(name, run)


def _route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A renormalised softmax is the softmax of the chosen logits."""
    chosen, ids = logits.topk(top_k)
    return ids.int(), chosen.softmax(dim=-1)


def whole_layer(name: str, copies: Sequence[Layer]) -> Contender:
    """A peer that takes ids. From logits, PyTorch's top-k comes first."""

    def run(call: int, batch: Inputs, from_logits: bool) -> torch.Tensor:
        routing = _route(batch.logits, batch.ids.shape[1]) if from_logits else batch[1:3]
        return copies[call % len(copies)](batch.x, *routing)

    return Contender(name, run)
