"""Measuring one layer at any number of tokens. docs/performance.md gives the method."""

import functools
import statistics
from collections.abc import Iterator, Sequence

import torch

import octomoe as om
from octomoe.bench import data, floor, machine, peers
from octomoe.bench.peers.contender import Contender, left_out_on_error, ours
from octomoe.bench.results import Cell, Timing
from octomoe.bench.shapes import Shape
from octomoe.bench.timing import microseconds_per_call

#: Calls rotate through this many copies of the weights, so that none finds its own in a cache.
COPIES = 4

#: The share of the free memory that they may take. The rest is for inputs and the floor's probe.
_MOST_MEMORY = 0.75

#: The reference is slow, so errors are taken over this many tokens.
CHECKED_TOKENS = 4


def calls_per_replay(tokens: int, device: torch.device) -> int:
    if device.type == "cpu" and tokens >= 512:
        return 1  # One such call reads every expert, and takes long enough alone.
    return 32 if tokens < 16 else 8 if tokens < 1024 else 4


def random_copies(shape: Shape, device: torch.device, precision: str) -> list[om.Experts]:
    """Fewer than `COPIES` of a layer that is a large part of the memory, and so fits no cache."""
    size, free = shape.local_experts * shape.expert_bytes, machine.free_bytes(device)
    if size > _MOST_MEMORY * free:
        raise ValueError(
            f"{shape.name} has {size / 1e9:,.1f} GB of weights, but must fit in {_MOST_MEMORY:.0%} "
            f"of the {free / 1e9:,.1f} GB that are free on {device}. Time one rank's part of it, "
            "with --experts, --local-experts, --top-k, --hidden and --intermediate."
        )
    torch.manual_seed(0)
    first = data.random_experts(shape, device, precision)
    count = min(COPIES, int(_MOST_MEMORY * free / size))
    return [first, *(data.copy_experts(first, device) for _ in range(count - 1))]


def random_batches(
    shape: Shape, tokens: int, device: torch.device, routing: str
) -> list[data.Inputs]:
    torch.manual_seed(tokens)
    return [
        data.random_inputs(shape, tokens, device, routing)
        for _ in range(calls_per_replay(tokens, device))
    ]


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    expected = expected.cpu().double()
    difference = result.cpu().double() - expected
    return float(difference.norm() / expected.norm().clamp(min=torch.finfo(expected.dtype).tiny))


class LayerBench:
    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        *,
        precision: str,
        against: Sequence[str] = (),
        backends: Sequence[str] = (),
    ) -> None:
        """`against` names modules of `peers`, and `backends` vLLM's, which are by default all."""
        self._shape = shape
        self._device = device
        self._copies = random_copies(shape, device, precision)
        first = self._copies[0]
        self._on_cpu = (
            first if device.type == "cpu" else data.copy_experts(first, torch.device("cpu"))
        )
        self._peers = peers.contenders(against, self._copies, shape, backends)
        self._references: dict[tuple[str, int], tuple[list[torch.Tensor], torch.Tensor]] = {}

    def _checked(
        self, batches: list[data.Inputs], routing: str
    ) -> tuple[data.Inputs, torch.Tensor]:
        """A batch, and the reference for its first tokens, which all batch sizes share."""
        count = min(len(batches[0].x), CHECKED_TOKENS)
        if (routing, count) not in self._references:
            # A batch may miss every local expert, and would then prove nothing.
            held = self._shape.local_experts
            best = max(batches, key=lambda batch: int((batch.ids[:count] < held).sum()))
            first = [tensor[:count].clone() for tensor in best]
            self._references[routing, count] = first, om.reference(self._on_cpu, *first[:3])
        first, expected = self._references[routing, count]
        pairs = zip(first, batches[0], strict=True)
        return data.Inputs(*(torch.cat([own, rest[count:]]) for own, rest in pairs)), expected

    def measure(
        self,
        tokens: int,
        limits: floor.Floor,
        *,
        routing: str = "uniform",
        from_logits: bool = False,
    ) -> Cell:
        shape, device = self._shape, self._device
        batches = random_batches(shape, tokens, device, routing)
        checked, expected = self._checked(batches, routing)

        def time(contender: Contender) -> Timing:
            result = contender.run(0, checked, from_logits)
            error = relative_error(result[:CHECKED_TOKENS], expected)
            calls = [
                functools.partial(contender.run, call, batch, from_logits)
                for call, batch in enumerate(batches)
            ]
            return Timing(contender.name, microseconds_per_call(calls, device), error)

        def time_peers() -> Iterator[Timing]:
            for peer in self._peers:
                with left_out_on_error(peer.name, f"{shape.name}, {tokens} tokens"):
                    yield time(peer)

        plan = self._copies[0].explain(tokens, shape.top_k)
        sizes = [floor.touched_bytes(shape, batch) for batch in batches]
        operations = statistics.fmean(floor.operations(shape, batch) for batch in batches)
        arithmetic_us = limits.arithmetic_us(shape, plan.precision, operations)
        return Cell(
            shape=shape,
            tokens=tokens,
            routing=routing,
            from_logits=from_logits,
            precision=plan.precision,
            touched_bytes=statistics.fmean(sizes),
            operations=operations,
            read_us=limits.read_us(sizes),
            arithmetic_us=arithmetic_us,
            ours=time(ours(plan.kernel, self._copies, shape.top_k)),
            peers=list(time_peers()),
            asked_precision=self._copies[0].precision,
        )
