"""A checkpoint's files, in a folder or on the Hub. Only safetensors are ever read."""

import bisect
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Files:
    """A Hub model's files are fetched as they are needed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self._on_hub = not Path(path).exists() and isinstance(path, str) and _is_hub_name(path)
        self._folder = Path(path)
        self._kept: dict[str, Any] | None = None
        if self._on_hub:
            self._folder = _download(self.name, CONFIG, None).parent
        elif not self._folder.is_dir():
            raise ValueError(
                f"path is {self.name!r}, but must be a checkpoint's folder or a Hub name."
            )

    def path(self, name: str) -> Path:
        """Where one of the files is. It cannot be outside the folder."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{self._folder / INDEX} names {name!r}, which is outside its folder.")
        path = self._folder / name
        if self._on_hub and not path.exists():
            return _download(self.name, name, self._folder.name)
        # The Hub's cache has <cache>/models--<name>/snapshots/<commit>, whose files are links.
        root = self._folder.resolve()
        if root.parent.name == "snapshots" and root.parent.parent.name.startswith("models--"):
            root = root.parents[2]
        if not path.resolve().is_relative_to(root):
            raise ValueError(f"{path} is a link to {path.resolve()}, which is outside its folder.")
        if not path.is_file():
            raise ValueError(f"{path} is missing.")
        return path

    def names(self) -> list[str]:
        """The files at the top of the folder."""
        if not self._on_hub:
            return sorted(path.name for path in self._folder.iterdir() if path.is_file())
        with _hub(self.name) as hub:
            names = hub.list_repo_files(self.name, revision=self._folder.name)
        return [name for name in names if "/" not in name]

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is no JSON: {error}.") from None
        if not isinstance(document, dict):
            raise ValueError(f"{path} holds a {type(document).__name__}, but must hold an object.")
        return document

    @functools.cached_property
    def shards(self) -> dict[str, str]:
        """Each tensor's file."""
        names = (INDEX, SINGLE)
        present = next((name for name in names if (self._folder / name).exists()), None)
        if present is None and self._on_hub:  # Asking fetches the file, so it stops at the first.
            commit = self._folder.name
            present = next((name for name in names if _is_on_hub(self.name, name, commit)), None)
        if present is None:
            pickled = [name for name in self.names() if name.endswith(PICKLES)]
            why = f" {pickled[0]} is pickled, and is never loaded." if pickled else ""
            raise ValueError(f"{self.name} has neither {SINGLE} nor {INDEX}.{why}")
        if present == SINGLE:
            with self.open(SINGLE) as file:
                return dict.fromkeys(file.keys(), SINGLE)
        shards = self.json(INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and name.endswith(".safetensors") for name in shards.values()
        ):
            raise ValueError(
                f"{self.path(INDEX)}: weight_map must name a .safetensors file for each tensor."
            )
        return shards

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Any]:
        kept = {} if self._kept is None else self._kept
        try:
            if name not in kept:
                kept[name] = safe_open(self.path(name), framework="pt")
            yield kept[name]
        except SafetensorError as error:
            raise ValueError(f"{self.path(name)} is truncated or damaged: {error}.") from None

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Meanwhile each file's header is parsed once, and its tensors share their pages' life."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def tensor(self, name: str) -> torch.Tensor:
        """A view of the file. Its pages are read when touched, and released with it."""
        if name not in self.shards:
            raise ValueError(f"{self.name} has no tensor {name}.")
        with self.open(self.shards[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.shards)

    def under(self, prefix: str) -> list[str]:
        """The tensors of a module such as `model.layers.3.mlp`, and of those inside it."""
        module = prefix.removesuffix(".")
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
            raise ValueError(f"{self._folder / self.shards[name]}, {name}: {error}") from None


def _is_hub_name(path: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) is not None


@contextlib.contextmanager
def _hub(model: str) -> Iterator[Any]:
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError(
            f"path is {model!r}, which is no folder. A Hub name needs: pip install 'octomoe[hub]'."
        ) from None
    try:
        yield huggingface_hub
    except (OSError, ValueError) as error:
        raise ValueError(
            f"path is {model!r}, which is no folder, and the Hub says: {error}"
        ) from None


def _download(model: str, name: str, commit: str | None) -> Path:
    with _hub(model) as hub:
        return Path(hub.hf_hub_download(model, name, revision=commit))


def _is_on_hub(model: str, name: str, commit: str) -> bool:
    with _hub(model) as hub:
        try:
            hub.hf_hub_download(model, name, revision=commit)
        except hub.errors.EntryNotFoundError:
            return False
    return True
