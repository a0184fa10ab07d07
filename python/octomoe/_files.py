"""Writing files."""

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """Writes where `open(path, "wb")` would, but never leaves a regular file half-written."""
    try:
        descriptor = _own_descriptor(path)
        if descriptor is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(content)
        elif path.exists() and not path.is_file():  # A FIFO or a device.
            path.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _own_descriptor(path: Path) -> int | None:
    """The open file that a name like /dev/stdout stands for. It may be a log, to be added to."""
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # Which refuses a loop of links.
    while path.is_symlink():
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def _replace(path: Path, content: bytes) -> None:
    exists = path.exists()
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = path.with_name(f".octomoe-{secrets.token_hex(8)}")
    draft.touch(0o600 if exists else 0o666, exist_ok=False)
    try:
        with draft.open("wb") as stream:
            if exists:
                _copy_permissions(path, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """The mode, any access control list, and the owner and group where this user may set them."""
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(PermissionError):
            os.chown(target, owner, group)
    shutil.copystat(source, target)
    if target.stat().st_gid != status.st_gid:  # Another group must not gain its rights.
        target.chmod(status.st_mode & 0o707)
