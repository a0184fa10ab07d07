"""What the serving engines' plugins share: their switch, and their lines in the engine's log."""

import contextlib
import os
from collections.abc import Iterator

import torch

from octomoe import _native
from octomoe.compat._errors import CALL

TAKES = "octomoe takes %s: %s."
LEAVES = "octomoe leaves %s to the engine: %s."

_HOPPER = 9


class Unsupported(Exception):
    """Why a layer is left to the engine."""


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}, but must be 0 or 1.")
    return value == "1"


@contextlib.contextmanager
def importing(variable: str, tested: str) -> Iterator[None]:
    """The engines' insides change with every release."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{variable} is 1, but the plugin, which is written for {tested}, does not fit the "
            f"release that is installed: {error}"
        ) from error


def leave_if(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


@contextlib.contextmanager
def leaving_if_refused() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Unsupported(str(error).removeprefix(f"{CALL}: ").removesuffix(".")) from None


def check_device(is_cpu: bool, is_cuda: bool) -> None:
    """On other GPUs than Hopper we have only general kernels, and the engine has tuned ones."""
    if not is_cpu:
        is_hopper = is_cuda and torch.cuda.get_device_capability()[0] == _HOPPER
        leave_if(not is_hopper, "the device is neither a CPU nor a Hopper GPU")
        leave_if(not _native.built_with_cuda(), "octomoe was built without CUDA")
