"""Our own layer with `batch_invariant`, to show what that costs."""

import dataclasses
from collections.abc import Sequence

import octomoe as om
from octomoe.bench.peers.contender import Contender, ours
from octomoe.bench.shapes import Shape


def contenders(copies: Sequence[om.Experts], shape: Shape) -> list[Contender]:
    invariant = [dataclasses.replace(copy, batch_invariant=True) for copy in copies]
    return [ours("octomoe batch_invariant", invariant, shape.top_k)]
