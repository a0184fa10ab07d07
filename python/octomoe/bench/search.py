"""Searching the plan's choices for one size of batch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import octomoe as om
from octomoe._tuning import CHOICES, Entry
from octomoe.bench.data import Inputs
from octomoe.bench.timing import microseconds_per_call

#: Beyond this the decode kernels read the weights again for each chunk, and cannot win.
_MOST_DECODE_SLOTS = 512

#: A smaller gain than this is noise, and the planner's choice stays.
_LEAST_GAIN = 1.01

#: As in the planner, 16-bit activations win unless they are this much slower.
_ACCURACY_WORTH = 1.02


class Outcome(NamedTuple):
    entry: Entry
    untuned_us: float
    tuned_us: float


def choose(untuned: Entry, untuned_decodes: bool, time: Callable[[Entry], float]) -> Outcome:
    def cost(entry: Entry, us: float) -> float:
        decodes = untuned_decodes if entry.decode is None else entry.decode
        return us / (_ACCURACY_WORTH if decodes else 1)

    candidates = [
        Entry(untuned.tokens, untuned.top_k, False, *choices)
        for choices in itertools.product((False, True), repeat=len(CHOICES) - 1)
    ]
    if untuned.tokens * untuned.top_k <= _MOST_DECODE_SLOTS:
        candidates.append(untuned._replace(decode=True))
    best = min(candidates, key=lambda entry: cost(entry, time(entry)))
    # The winner of many timings was also lucky, so it is timed again, in turns with the planner's.
    turns = [(time(untuned), time(best)) for _ in range(3)]
    untuned_us, best_us = map(min, zip(*turns, strict=True))
    if cost(best, best_us) * _LEAST_GAIN < cost(untuned, untuned_us):
        return Outcome(best, untuned_us, best_us)
    return Outcome(untuned, untuned_us, untuned_us)


def search(copies: Sequence[om.Experts], batches: Sequence[Inputs]) -> Outcome:
    def time(entry: Entry) -> float:
        layers = itertools.cycle(layer._with_tuning(entry) for layer in copies)
        calls = [functools.partial(next(layers), *batch[:3]) for batch in batches]
        return microseconds_per_call(calls, batches[0].x.device)

    tokens, top_k = batches[0].ids.shape
    decodes = copies[0]._with_tuning().explain(tokens, top_k).kernel == "decode_mma"
    return choose(Entry(tokens, top_k), decodes, time)
