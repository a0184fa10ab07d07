"""Reading a block's experts, or a rank's slice of each, into stacks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from octomoe._origin import Origin
from octomoe.checkpoint import cutting
from octomoe.checkpoint.blocks import Block, Matrix
from octomoe.checkpoint.config import activation_of
from octomoe.checkpoint.storage import Storage
from octomoe.experts import Experts
from octomoe.hybrid.slices import Allocate
from octomoe.weight import FOUR_BIT, Weight

#: Shards are cut at multiples of this, which keeps every format aligned for the fast kernels.
_SHARD_UNIT = 32


class ExpertsReader:
    """Of a block's routed experts, or of its shared one. `router` is the block's matrix."""

    def __init__(
        self,
        storage: Storage,
        block: Block,
        shard: tuple[int, int],
        router: Tensor,
        *,
        shared: bool,
    ) -> None:
        self._storage, self._block, self._is_shared = storage, block, shared
        self._matrices = block.shared() if shared else block.routed()
        self._rank = shard[0]
        size = self._matrices[-1].cols
        self._part = _part(size, *shard)
        module = f"{block.name}'s shared expert" if shared else block.name
        self._origin = Origin.of(module, router, self._part, size)
        files, experts = storage.files, block.config.experts
        counts = ([experts], [experts + block.config.zero_experts])  # The zero ones go unread.
        for matrix in self._matrices:
            stack = matrix.stacked and files.first_of(matrix.name, f"{matrix.name}_blocks")
            if stack and (shape := list(files.shape(stack)))[:1] not in counts:
                raise ValueError(
                    f"{files.name}, {stack}: it has shape {shape}, but the configuration has "
                    f"{experts} experts."
                )

    def read(
        self, ids: Sequence[int], allocate: Allocate, precision: str | None = None, **options: Any
    ) -> Experts:
        """`options` are those of `Experts`. The precision is by default the checkpoint's."""
        config, storage = self._block.config, self._storage
        kind = "shared expert's " if self._is_shared else ""
        names = [
            f"{storage.files.name}, {self._block.name}: {kind}{name}"
            for name in (("gate", "up", "down") if config.gated else ("up", "down"))
        ]
        *first, down = cutting.stack(self._expert, ids, allocate, names)
        if precision is None and storage.weight_only(self._matrices[-1].name.format(ids[0])):
            precision = "a16"
        elif precision is None:  # For four-bit weights, "auto" would keep 16-bit activations.
            precision = "fast" if down.format in FOUR_BIT else "auto"
        return Experts(
            (first[0], first[1]) if config.gated else first[0],
            down,
            layout="gate_up" if config.gated else "ungated",
            activation=activation_of(config, shared=self._is_shared),
            precision=precision,
            origin=self._origin,
            **options,
        )

    def _expert(self, expert: int) -> tuple[Weight, ...]:
        *first, down = (self._matrix(matrix, expert) for matrix in self._matrices)
        if self._matrices[0].holds == "gate_up":
            size = self._matrices[-1].cols
            halves = (
                (slice(0, 2 * size, 2), slice(1, 2 * size, 2))
                if self._matrices[0].interleaved
                else (slice(0, size), slice(size, 2 * size))
            )
            first = [cutting.cut_rows(first[0], half) for half in halves]
        bias = None if self._rank else down.bias
        return (
            *(cutting.cut_rows(weight, self._part) for weight in first),
            dataclasses.replace(cutting.cut_cols(down, self._part), bias=bias),
        )

    def _matrix(self, matrix: Matrix, expert: int) -> Weight:
        storage, config, name = self._storage, self._block.config, matrix.name.format(expert)
        sizes = (matrix.rows, matrix.cols)
        if matrix.stacked:
            weight = storage.stacked(name, expert, *sizes, transposed=matrix.transposed)
        elif name in storage.files.shards:
            weight = Weight(self._block.linear(name, *sizes)[0][None])
        else:
            weight = storage.matrix(name, *sizes)
        if config.biased and weight.bias is None:
            bias = f"{name}_bias" if matrix.stacked else f"{name}.bias"
            raise ValueError(f"{storage.files.name} has no tensor {bias}.")
        return weight


def _part(intermediate: int, rank: int, world: int) -> slice:
    units = -(-intermediate // _SHARD_UNIT)
    if world > units:
        raise ValueError(
            f"load: shard has a world of {world}, but an intermediate of {intermediate} allows at "
            f"most {units}."
        )
    start, stop = (units * index // world * _SHARD_UNIT for index in (rank, rank + 1))
    return slice(start, min(stop, intermediate))
