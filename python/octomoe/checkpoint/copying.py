"""A new checkpoint's folder, with the files of an old one that are not its model's weights."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from octomoe.checkpoint.files import Files

#: The model once more, which an engine might load in place of the new weights.
_OTHER_WEIGHTS = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|consolidated)([-._]\d+([-_]of[-_]\d+)?)?"
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack)(\.index\.json)?"
    r"|.*\.gguf|(original|metal|checkpoint-\d+)/"
)


def other_files(files: Files, replaced: set[str]) -> tuple[list[str], dict[str, str]]:
    """Those to copy, and why each of the rest is left out. A folder's name ends with a slash."""
    copied, left_out = [], {}
    for name in files.walk():
        if name in replaced:
            continue
        path, top = files.folder / name, "".join(name.partition("/")[:2])
        if hidden := re.match(r"(.*?/)??\.[^/]*/", name):
            left_out[hidden[0]] = "a hidden folder"
        elif _OTHER_WEIGHTS.fullmatch(top):
            left_out[top] = "another copy of the weights"
        elif not files.is_inside(name):
            left_out[name] = "a link that leads outside the model's folder"
        elif not files.on_hub and not path.is_file():
            left_out[name] = "not a regular file"
        else:
            copied.append(name)
    return copied, left_out


def check_output(output: Path) -> None:
    if os.path.lexists(output):
        raise ValueError(f"output is {str(output)!r}, but must not exist yet.")
    if not output.parent.is_dir():
        raise ValueError(f"output is {str(output)!r}, but its parent folder is missing.")


@contextlib.contextmanager
def drafting(source: Path, output: Path) -> Iterator["Draft"]:
    """`output` appears when the block ends well. Otherwise nothing is left."""
    with tempfile.TemporaryDirectory(prefix=f".{output.name[:40]}.", dir=output.parent) as scratch:
        draft = Draft(source, Path(scratch, "draft"))
        yield draft
        for path in (*draft.folder.rglob("*"), draft.folder):
            _sync(path)
        check_output(output)
        draft.folder.rename(output)


class Draft:
    """No copied file and no folder gets more readers than in `source`. All follow the umask."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._source, self.folder = source, folder
        self._make_folder(Path())

    def create(self, name: str) -> Path:
        """An empty file."""
        self._make_folder(Path(name).parent)
        (self.folder / name).touch()
        return self.folder / name

    def copy(self, name: str) -> None:
        shutil.copyfile(self._source / name, self.create(name))
        self._restrict(Path(name))

    def _make_folder(self, name: Path) -> None:
        for folder in (*reversed(name.parents), name):
            if not (self.folder / folder).exists():
                (self.folder / folder).mkdir()
                self._restrict(folder)

    def _restrict(self, name: Path) -> None:
        source, target = self._source / name, self.folder / name
        old, new = source.stat(), target.stat()
        allowed = old.st_mode & 0o077
        if old.st_gid != new.st_gid or _has_acl(target):  # The group's bits are for other people.
            allowed = (allowed >> 3 & allowed) * 0o011
        if _has_acl(source):  # The group's bits are then only a mask.
            allowed = 0
        mode = stat.S_IMODE(new.st_mode) & (0o7700 | allowed)
        target.chmod(mode | (mode & 0o444) >> 2 & old.st_mode)  # A script stays one.


def _has_acl(path: Path) -> bool:
    with contextlib.suppress(OSError):  # Some file systems have no extended attributes.
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
