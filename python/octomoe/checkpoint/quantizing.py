"""Copying a checkpoint with its routed experts quantised."""

import dataclasses
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from octomoe._recipe import Recipe
from octomoe.checkpoint import copying
from octomoe.checkpoint.block_fp8 import BlockFp8
from octomoe.checkpoint.compressing import Compressing
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.checkpoint.methods import find_description


class Writer(Protocol):
    """Of one layout. Making one refuses what config.json shows, before any shard is fetched."""

    count: int  #: Of the tensors of codes so far.

    def plan(self) -> set[str]:
        """The tensors to replace."""

    def replacements(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """What takes the place of one of those, which may be nothing."""

    def finish(self) -> None:
        """Refuses a replaced tensor that was never read."""

    def description(self, kept: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """The `quantization_config`, given the shapes of the tensors that stay as they are."""

    def caveat(self, output: Path) -> str | None:
        """Which other reader would get the result wrong."""


class Summary(NamedTuple):
    quantized_tensors: int
    bytes_before: int
    bytes_after: int
    left_out: dict[str, str]  #: Why, for each file or folder.


def quantize_checkpoint(
    files: Files,
    output: Path,
    device: torch.device,
    progress: Callable[[list[str]], Iterable[str]] = iter,
    recipe: Recipe | None = None,
) -> Summary:
    """Holds one new shard at a time. `output` appears only when it is whole.

    With a recipe it has compressed-tensors' layout, and without one it is block FP8.
    """
    copying.check_output(output)
    if (description := find_description(files)) is not None:
        raise ValueError(
            f"{description.where}quant_method is {description.values.get('quant_method')!r}, but "
            "the model must not be quantised yet."
        )
    copied, left_out = copying.other_files(files, {CONFIG, files.entry, *files.shard_names})
    if recipe and any(Path(name).name.startswith("adapter") for name in copied):
        recipe = dataclasses.replace(recipe, rescales=False)  # It adds to each matrix as it was.
    writer: Writer = Compressing(files, device, recipe) if recipe else BlockFp8(files, device)
    for shard in files.shard_names:
        files.shard(shard)
    if not (experts := writer.plan()):
        raise ValueError(f"{files.name} has no experts' weights.")

    shards: dict[str, str] = {}
    before = after = 0
    with copying.drafting(files.folder, output) as draft:
        for name in copied:
            files.path(name)
            draft.copy(name)
        names = progress(sorted(files.shards, key=files.shards.__getitem__))
        for shard, own in itertools.groupby(names, key=files.shards.__getitem__):
            tensors: dict[str, Tensor] = {}
            for name in own:
                before += files.shard(shard).nbytes(name)
                if name in experts:
                    tensors.update(writer.replacements(name))
                else:
                    tensors[name] = files.tensor(name)
            if tensors:
                _save(tensors, draft.create(shard), files.shard(shard).metadata, output)
            shards |= dict.fromkeys(tensors, shard)
            after += sum(tensor.nbytes for tensor in tensors.values())

        writer.finish()
        written = writer.description(_kept_shapes(files, experts, copied))
        documents = {CONFIG: files.json(CONFIG) | {"quantization_config": written}}
        if files.entry.endswith(".json"):
            metadata = files.json(files.entry).get("metadata")
            metadata = (metadata if isinstance(metadata, dict) else {}) | {"total_size": after}
            documents[files.entry] = {"metadata": metadata, "weight_map": shards}
        for name, document in documents.items():
            draft.create(name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    if caveat := writer.caveat(output):
        warnings.warn(caveat, stacklevel=2)
    return Summary(writer.count, before, after, left_out)


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], output: Path) -> None:
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata=metadata | {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{output / path.name} cannot be written: {error}") from None
    path.chmod(mode)  # The library renames a private file over it.


def _kept_shapes(files: Files, replaced: set[str], copied: list[str]) -> dict[str, tuple[int, ...]]:
    shapes = {name: files.shape(name) for name in files.shards.keys() - replaced}
    for name in copied:
        if name.endswith(".safetensors") and "/" not in name and not name.startswith("adapter"):
            shapes |= {key: files.shard(name).shape(key) for key in files.shard(name).names}
    return shapes
