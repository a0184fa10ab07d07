"""A checkpoint's files, in a folder or on the Hub, and which of them has each tensor."""

import bisect
import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from octomoe.checkpoint import hub
from octomoe.checkpoint.shard import Shard, printable

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")

_NO_GGUF = "is a GGUF file, but only safetensors checkpoints can be read."


class Files:
    """A Hub model's files are fetched as they are needed. Only safetensors are ever read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.folder = Path(path)
        self._opened: dict[str, Shard] = {}
        self._sorted: list[str] = []
        if self.name.lower().endswith(".gguf") and not self.folder.is_dir():
            raise ValueError(f"path is {self.name!r}, which {_NO_GGUF}")
        self.on_hub = not self.folder.exists() and isinstance(path, str) and hub.is_name(path)
        if not self.on_hub and not self.folder.is_dir():
            parent = self.folder.parent
            hint = f" {parent} is a folder here, so the Hub was not asked."
            near = len(self.folder.parts) == 2 and parent.is_dir() and not self.folder.exists()
            raise ValueError(
                f"path is {self.name!r}, but must be a checkpoint's folder or a Hub name."
                + (hint if near else "")
            )
        config = hub.download(self.name, CONFIG, None) if self.on_hub else self.folder / CONFIG
        if config is None or not config.exists():
            names = hub.names(self.name, None) if self.on_hub else self._top_names()
            raise ValueError(f"{self.folder / CONFIG} is missing.{_other_formats(names)}")
        self.folder = config.parent
        self._root = _root_of(self.folder.resolve())

    def has(self, name: str) -> bool:
        """Asking fetches the file."""
        return (self.folder / name).exists() or (
            self.on_hub and hub.download(self.name, name, self.folder.name) is not None
        )

    def is_inside(self, name: str) -> bool:
        """Whether a file stays in the checkpoint when links are followed."""
        return Path(os.path.realpath(self.folder / name)).is_relative_to(self._root)

    def path(self, name: str) -> Path:
        """Where one of the files is. It cannot be outside the folder."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{self.name} names the file {name!r}, which is outside its folder.")
        path = self.folder / name
        if not self.is_inside(name):
            target = printable(os.path.realpath(path))
            raise ValueError(f"{printable(path)} is a link to {target}, outside its folder.")
        if not self.has(name) or not path.is_file():
            raise ValueError(f"{printable(path)} is missing.")
        return path

    def walk(self) -> list[str]:
        """All but folders, at any depth. Of a hidden folder, only its name and a slash."""
        if self.on_hub:
            return hub.names(self.name, self.folder.name)
        names, folders = [], [self.folder]
        for folder in folders:
            for path in sorted(folder.iterdir()):
                is_folder = path.is_dir() and not path.is_symlink()
                if is_folder and not path.name.startswith("."):
                    folders.append(path)
                else:
                    names.append(path.relative_to(self.folder).as_posix() + "/" * is_folder)
        return names

    def _top_names(self) -> list[str]:
        return [path.name for path in self.folder.iterdir()]

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            document = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is no JSON: {error}.") from None
        if not isinstance(document, dict):
            raise ValueError(f"{path} holds a {type(document).__name__}, but must hold an object.")
        return document

    @functools.cached_property
    def entry(self) -> str:
        """The single file or the index that transformers would start from."""
        named = self.json(CONFIG).get("transformers_weights")
        if named is not None:
            if not _is_file_name(named, ".safetensors", ".safetensors.index.json"):
                raise ValueError(
                    f"{self.path(CONFIG)}: transformers_weights is {named!r}, but must name a "
                    ".safetensors file or their index."
                )
            return str(named)
        for name in (SINGLE, INDEX):
            if self.has(name):
                return name
        why = _other_formats(self.walk() if self.on_hub else self._top_names())
        raise ValueError(f"{self.name} has neither {SINGLE} nor {INDEX}.{why}")

    @functools.cached_property
    def _index(self) -> dict[str, str]:
        if self.entry.endswith(".safetensors"):
            return dict.fromkeys(self.shard(self.entry).names, self.entry)
        index = self.json(self.entry).get("weight_map")
        for name in index.values() if isinstance(index, dict) else [index]:
            if not isinstance(index, dict) or not _is_file_name(name, ".safetensors"):
                raise ValueError(
                    f"{self.path(self.entry)}: weight_map has {name!r}, but must name a "
                    ".safetensors file for each tensor."
                )
        return dict(index or {})

    @functools.cached_property
    def shard_names(self) -> list[str]:
        return sorted(set(self._index.values()))

    @functools.cached_property
    def shards(self) -> dict[str, str]:
        """Each tensor's file.

        As in transformers, the index only lists the files: their own headers say what they hold,
        and of two with one tensor the later counts. The index speaks for a file that is absent or
        damaged, which is an error only once one of its tensors is needed.
        """
        for name in self.shard_names:
            if not self.on_hub or (self.folder / name).exists():
                with contextlib.suppress(ValueError, OSError):
                    self.shard(name)
        shards: dict[str, str] = {}
        for name in sorted(self._opened.keys() & self.shard_names):
            shards.update(dict.fromkeys(self._opened[name].names, name))
        unseen = {tensor: name for tensor, name in self._index.items() if name not in self._opened}
        return shards | unseen

    def shard(self, name: str) -> Shard:
        if name not in self._opened:
            self._opened[name] = Shard(self.path(name))
            # A file that was just fetched may hold more than the index said.
            self.__dict__.pop("shards", None)
            self._sorted = []
        return self._opened[name]

    def _shard_with(self, name: str) -> Shard:
        if name in self.shards and self.shards[name] not in self._opened:
            self.shard(self.shards[name])
            return self._shard_with(name)
        if name not in self.shards:
            raise ValueError(f"{self.name} has no tensor {printable(name)}.")
        return self._opened[self.shards[name]]

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's, without reading it."""
        return self._shard_with(name).shape(name)

    def tensor(self, name: str, expert: int | None = None) -> torch.Tensor:
        """A new tensor on the CPU. With `expert`, only that part of a stack is read."""
        shard = self._shard_with(name)
        if expert is not None and expert >= (count := (*shard.shape(name), 0)[0]):
            raise ValueError(
                f"{shard.path}, {printable(name)}: it has {count} experts, but the configuration "
                "has more."
            )
        return shard.read(name, expert)

    def under(self, prefix: str) -> list[str]:
        """The tensors of a module such as `model.layers.3.mlp`, and of those inside it."""
        self._sorted = self._sorted or sorted(self.shards)
        module = prefix.removesuffix(".")
        # "/" is the character after ".".
        start, stop = (bisect.bisect_left(self._sorted, module + end) for end in "./")
        return self._sorted[start:stop]

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.shards), None)

    @contextlib.contextmanager
    def blamed_for(self, name: str) -> Iterator[None]:
        """Has the library's errors name the tensor, and its file."""
        try:
            yield
        except (TypeError, ValueError) as error:
            path = self.folder / self.shards.get(name, "")
            raise ValueError(printable(f"{path}, {name}: {error}")) from None


def _root_of(folder: Path) -> Path:
    """How far links may lead. Those in `<cache>/models--<name>/snapshots/` lead into the cache."""
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return parent.parents[1]
    return folder


def _is_file_name(name: object, *endings: str) -> bool:
    return isinstance(name, str) and name.isprintable() and name.endswith(endings)


def _other_formats(names: list[str]) -> str:
    for name in sorted(names):
        if name.lower().endswith(".gguf"):
            return f" {printable(name)} {_NO_GGUF}"
    pickled = sorted(name for name in names if name.endswith(_PICKLES))
    return f" {printable(pickled[0])} is pickled, and is never loaded." if pickled else ""
