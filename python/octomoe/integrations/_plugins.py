"""What the serving engines' plugins share: their switch, log, kept objects and shards."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import torch

from octomoe import _native
from octomoe.compat._errors import CALL
from octomoe.integrations import _budget
from octomoe.weight import FIXED_SCALES

TAKES = "octomoe takes %s: %s."
LEAVES = "octomoe leaves %s to the engine: %s."

T = TypeVar("T")

_AMPERE, _HOPPER = 8, 9


class Unsupported(Exception):
    """Why a layer is left to the engine."""


class Summary:
    """One line in the engine's log for each outcome, however many layers share it."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self.said: set[tuple[str, str]] = set()

    def takes(self, layer: str, weights: object) -> None:
        self._say(logging.INFO, TAKES, layer, str(weights))

    def leaves(self, layer: str, reason: object) -> None:
        self._say(logging.WARNING, LEAVES, layer, str(reason))

    def _say(self, level: int, line: str, layer: str, detail: str) -> None:
        if (line, detail) not in self.said:
            self.said.add((line, detail))
            self._logger.log(level, line, f"{layer} and the layers like it", detail)


class Kept(Generic[T]):
    """An object that describes some tensors, and is made again only when one of them has moved.

    Make it at a call, never while loading: a reload may process temporary parameters, and the
    object would keep them alive.
    """

    def __init__(self) -> None:
        self._made: tuple[list[int], T] | None = None

    def get(self, tensors: Iterable[torch.Tensor | None], make: Callable[[], T]) -> T:
        addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        if self._made is None or self._made[0] != addresses:
            self._made = addresses, make()
        return self._made[1]


def shard_blocks(rank: int, shard: int, block: int) -> range:
    """The scale blocks that a rank's shard of an axis touches. Neighbours may share one."""
    return range(rank * shard // block, -(-(rank + 1) * shard // block))


def as_every_ranks(
    scales: torch.Tensor, name: str, axis: int, block: int, size: int, own: range, ranks: int
) -> torch.Tensor:
    """The engines' loaders take an equal share for each rank, so they get ours as every rank's.

    `axis` of a checkpoint's scales runs along the intermediate `size`, in blocks of `block`.
    """
    blocks = -(-size // block)
    if scales.dim() < 2 or scales.shape[axis] != blocks:
        raise ValueError(
            f"octomoe: {name} has shape {list(scales.shape)}, but needs {blocks} blocks of "
            f"{block} along the intermediate size, {size}."
        )
    return torch.cat([scales.narrow(axis, own.start, len(own))] * ranks, axis)


def multiplier(divisor: torch.Tensor) -> torch.Tensor:
    """NVFP4's global scale, from the reciprocal that compressed-tensors stores."""
    return divisor.float().reciprocal()


def check_nvfp4(group_size: int, shard: int) -> None:
    """`shard` is a rank's part of the intermediate size."""
    (_, block), _ = FIXED_SCALES["nvfp4"]
    leave_if(group_size != block, f"NVFP4's groups have {group_size} columns, not {block}")
    leave_if(shard % block, f"a shard of {shard} columns would split NVFP4's groups of {block}")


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
    """On other GPUs than Hopper the engine has tuned kernels, but none for a budget."""
    if is_cpu:
        return
    major = torch.cuda.get_device_capability()[0] if is_cuda else 0
    if _budget.gpu_bytes() is None:
        leave_if(major != _HOPPER, "the device is neither a CPU nor a Hopper GPU")
    else:
        leave_if(major < _AMPERE, "the device is neither a CPU nor an NVIDIA GPU from Ampere on")
    leave_if(not _native.built_with_cuda(), "octomoe was built without CUDA")
