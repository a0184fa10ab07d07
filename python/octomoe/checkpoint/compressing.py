"""Quantising a checkpoint's routed experts into compressed-tensors' layout."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octomoe._recipe import Recipe
from octomoe.checkpoint import compressed
from octomoe.checkpoint.block_fp8 import ONLY_STACKS
from octomoe.checkpoint.blocks import Block, find_blocks
from octomoe.checkpoint.config import family_name, read_config
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.routed import Routed
from octomoe.checkpoint.storage import Storage

#: The families that transformers cannot read in this layout. Most it knows only as stacks.
_NOT_IN_TRANSFORMERS = (
    *ONLY_STACKS,
    "aria",
    "ergo",
    "gpt_oss",
    "inkling2",
    "inkling2_loop",
    "jetmoe",
    "minimax_m3_vl",
    "muse_spark",
    "openai_privacy_filter",
    "step3p7",
    "unlimited_ocr",
)


class Compressing:
    def __init__(self, files: Files, device: torch.device, recipe: Recipe) -> None:
        self._files, self._device, self._recipe = files, device, recipe
        self._family = family_name(files)
        config = read_config(files)
        self._refuse_partial_groups(config.expert_hidden, config.intermediate)
        self._scheme: dict[str, Any] = {}
        #: An expert is done whole, when the first of its tensors comes up.
        self._owners: dict[str, tuple[Routed, range]] = {}
        self._done: set[tuple[int, range]] = set()
        self.count = 0

    def _refuse_partial_groups(self, hidden: int, intermediate: int) -> None:
        group = (self._recipe.block or (1, 1))[1]
        if hidden % group or intermediate % group:
            raise ValueError(
                f"{self._files.name} has experts of {hidden} x {intermediate}, but "
                f"compressed-tensors needs multiples of the group size, {group}."
            )

    def plan(self) -> set[str]:
        storage = Storage(self._files)
        for block in find_blocks(storage):
            self._refuse_partial_groups(block.config.expert_hidden, block.config.intermediate)
            routed = Routed(storage, block, self._recipe)
            names, every = routed.tensor_names(), range(routed.count)
            for name, expert in names.items():
                self._owners[name] = routed, every if expert is None else every[expert : expert + 1]
                if not name.endswith(("weight", "bias", "_proj")):
                    raise ValueError(
                        f"{self._files.name} has {name}, but the model must not be quantised yet."
                    )
            if None not in names.values() and (missing := {*every} - {*names.values()}):
                where = f"{min(missing)} in {block.name}"
                raise ValueError(f"{self._files.name} has no tensors for expert {where}.")
        return set(self._owners)

    def replacements(self, name: str) -> Iterator[tuple[str, Tensor]]:
        routed, experts = self._owners[name]
        if (routed.block.index, experts) in self._done:
            return
        self._done.add((routed.block.index, experts))
        modules = self._modules(routed.block)
        for expert in experts:
            for module, weight in zip(modules, routed.expert(expert, self._device), strict=True):
                self._scheme = compressed.scheme(weight)
                self.count += 1
                for key, tensor in compressed.tensors(weight):
                    copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                    yield f"{module.format(expert)}.{key}", copy

    def _modules(self, block: Block) -> list[str]:
        """An expert's linear layers, with `{}` for its number."""
        matrices = block.routed()
        if not matrices[0].stacked:
            return [matrix.name for matrix in matrices]
        parts = ("gate", "up", "down") if block.config.gated else ("up", "down")
        names = (compressed.projection(self._family, part) for part in parts)
        return [f"{block.name}.experts.{{}}.{name}" for name in names]

    def finish(self) -> None:
        for routed in {routed for routed, _ in self._owners.values()}:
            routed.refuse_unread()

    def description(self, kept: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """Other experts than the language model's, such as a draft model's, are ignored."""
        ours = {routed.block.name for routed, _ in self._owners.values()}
        others = {name.partition(".experts.")[0] for name in kept if ".experts." in name} - ours
        ignored = [rf"re:{re.escape(block)}\.experts\b" for block in sorted(others)]
        return compressed.description({compressed.EVERY_EXPERT: self._scheme}, ignored)

    def caveat(self, output: Path) -> str | None:
        if self._family in _NOT_IN_TRANSFORMERS:
            why = f"cannot read {self._family} in this layout"
        elif self._family == "llama4":  # It makes linear layers of these.
            return None
        elif self._recipe.format == "nvfp4" or self._recipe.zero_points:
            what = "zero points" if self._recipe.zero_points else "global scales"
            why = f"does not apply experts' {what}"
        else:
            return None
        return (
            f"transformers {why}, so load {output} with "
            "octomoe.integrations.transformers.from_pretrained, not with its own."
        )
