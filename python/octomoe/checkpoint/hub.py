"""Fetching a checkpoint's files from the Hugging Face Hub, one at a time."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def is_name(path: str) -> bool:
    """Whether a path that does not exist means a model on the Hub.

    `models/typo` beside a folder `models` is a mistake, unless the Hub's cache has such a model.
    """
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) is None:
        return False
    if not Path(path).parent.is_dir():
        return True
    with contextlib.suppress(ValueError), _hub(path) as hub:
        return isinstance(hub.try_to_load_from_cache(path, "config.json"), str)
    return False


def download(model: str, name: str, commit: str | None) -> Path | None:
    """The file in the Hub's cache, or None if the model has no such file."""
    with _hub(model) as hub:
        try:
            return Path(hub.hf_hub_download(model, name, revision=commit))
        except hub.errors.EntryNotFoundError:
            return None


def names(model: str, commit: str | None) -> list[str]:
    with _hub(model) as hub:
        return sorted(hub.list_repo_files(model, revision=commit))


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
