"""A block's routed experts alone, quantised one at a time as they are read."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from octomoe._matrices import matrices_of, with_matrices
from octomoe._nests import map_tensors
from octomoe._recipe import Recipe
from octomoe._rounding import Inputs
from octomoe.activation import Activation
from octomoe.checkpoint import cutting
from octomoe.checkpoint.blocks import Block
from octomoe.checkpoint.stacks import ExpertsReader
from octomoe.checkpoint.storage import Storage
from octomoe.experts import Experts
from octomoe.hybrid import slices
from octomoe.weight import Weight

_ON_HOST = slices.allocating_on(torch.device("cpu"))


class Routed:
    """Making one reads no tensor. `recipe` applies to unquantised experts, and to no others."""

    def __init__(self, storage: Storage, block: Block, recipe: Recipe | None) -> None:
        self._storage, self.block, self.recipe = storage, block, recipe
        self.count = block.config.experts

    @functools.cached_property
    def _reader(self) -> ExpertsReader:
        config = self.block.config
        logits = config.experts + config.zero_experts
        router, _ = self.block.linear(self.block.router, logits, config.hidden)
        return ExpertsReader(self._storage, self.block, (0, 1), router, shared=False)

    def tensor_names(self) -> dict[str, int | None]:
        """All that belong to these experts, each with its expert's number, or None if stacked."""
        found: dict[str, int | None] = {}
        for matrix in self.block.routed():
            owner = matrix.name.removesuffix(".weight")
            parent = owner.partition(".{}")[0] if "{}" in owner else owner.rpartition(".")[0]
            own = re.compile(re.escape(owner).replace(r"\{\}", r"(\d{1,9})") + r"([._].*)?")
            for name in self._storage.files.under(parent):
                if match := own.fullmatch(name):
                    found[name] = None if matrix.stacked else int(match[1])
        return found

    def refuse_unread(self) -> None:
        """But for those of zero experts, which transformers 5.17 saves and never reads."""
        names = {name for name, id in self.tensor_names().items() if (id or 0) < self.count}
        self._storage.refuse_unread(self.block.name, lambda name: name not in names)

    def stored(self, expert: int) -> Experts:
        return self._reader.read([expert], _ON_HOST)

    @functools.cached_property
    def _inputs(self) -> Inputs | None:
        experts = map(self.stored, range(self.count))
        return None if self.recipe is None else self.recipe.inputs_of(experts)

    def expert(
        self, expert: int, device: torch.device, activation: Activation | None = None
    ) -> tuple[Weight, ...]:
        """Its matrices on the device, each as a stack of one.

        `activation` is what they will be run with, if that may not be the checkpoint's.
        """
        stored = map_tensors(self.stored(expert), lambda tensor: tensor.to(device))
        if self.recipe is None:
            return matrices_of(stored)
        stored = dataclasses.replace(stored, activation=activation or stored.activation)
        # Looking for inputs among quantised experts would read them all, and find none.
        inputs = self._inputs if matrices_of(stored)[0].scale is None else None
        weights = self.recipe.apply_to_experts(stored, inputs)
        for place, weight in enumerate(weights):
            if not _is_finite(weight):
                *first, down = self.block.routed()
                matrix = down if weight is weights[-1] else first[place % len(first)]
                name = matrix.name if matrix.stacked else f"{matrix.name.format(expert)}.weight"
                with self._storage.files.blamed_for(name):
                    raise ValueError("it has NaN or infinite values.")
        return weights

    def read(
        self,
        device: torch.device,
        activation: Activation,
        ids: Sequence[int],
        allocate: slices.Allocate,
        **options: Any,
    ) -> Experts:
        """`device` does the quantising, and `options` are those of `Experts`."""
        if self.recipe is None:
            experts = self._reader.read(ids, allocate, **options)
            return dataclasses.replace(experts, activation=activation)
        like = self.stored(ids[0])
        names = [f"{self._storage.files.name}, {self.block.name}"] * len(matrices_of(like))
        stacks = cutting.stack(lambda id: self.expert(id, device, activation), ids, allocate, names)
        return with_matrices(like, stacks, activation=activation, **options)


def _is_finite(weight: Weight) -> bool:
    """A block with a value that is not has no finite scale. E8M0's NaN is the byte 255."""
    if (scale := weight.scale) is None:
        return True
    return bool((scale != 255 if scale.dtype == torch.uint8 else scale.float().isfinite()).all())
