"""`OCTOMOE_GPU_BYTES`: an engine's routed experts in host memory, with some of them on the GPU.

The engine's parameters are whole, and on the host, so that its loaders and state dicts work as they
always do. The GPU holds copies of the experts that have been used most of late.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octomoe._composite import is_capturing
from octomoe._subset import places_of, stated_total
from octomoe.experts import Experts
from octomoe.hybrid import host, pinned, slices
from octomoe.hybrid.experts import MOST_THREADS, Hybrid
from octomoe.hybrid.follower import Follower

GPU_BYTES = "OCTOMOE_GPU_BYTES"
CPU_THREADS = "OCTOMOE_CPU_THREADS"

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(?:i?B)?)?", re.IGNORECASE)
_GIB = 1 << 30
_KEEPS = "octomoe has %.1f GiB of experts on the host, with %d threads, and %.1f GiB on the GPU."

_numbers = itertools.count()
_offloads: "weakref.WeakValueDictionary[int, Offload]" = weakref.WeakValueDictionary()


def gpu_bytes() -> int | None:
    """None if the variable is not set."""
    if not (value := os.environ.get(GPU_BYTES, "")):
        return None
    match = _SIZE.fullmatch(value)
    if match is None or ("." in match[1] and not match[2]):
        raise ValueError(
            f"{GPU_BYTES} is {value!r}, but must be a number of bytes, or a size such as 20G or "
            "512M."
        )
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def cpu_threads(ranks: int) -> int:
    """For each of the `ranks` processes that share this host."""
    if not (value := os.environ.get(CPU_THREADS, "")):
        return max(host.cores() // ranks, 1)
    if not (value.isdecimal() and 1 <= int(value) <= MOST_THREADS):
        raise ValueError(f"{CPU_THREADS} is {value!r}, but must be from 1 to {MOST_THREADS}.")
    return int(value)


def refuse_if(condition: object, option: str) -> None:
    if condition:
        raise ValueError(f"{GPU_BYTES} is set, but it cannot be used with {option}.")


class _Untouched(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_blank = func in (torch.empty, torch.zeros) or (
            func is Tensor.new_zeros and args[0].is_cpu
        )
        if is_blank and kwargs.get("device") is None:
            like = func(*args, **kwargs | {"device": "meta"})
            if like.numel() and like.dim():
                return pinned.untouched_zeros(like.shape, like.dtype)
        return func(*args, **kwargs)


@contextlib.contextmanager
def creating_on_host() -> Iterator[None]:
    """New tensors are on the host, and blank ones take no memory until they are loaded."""
    with torch.device("cpu"), _Untouched():
        yield


class Offload:
    """The placement of one layer, from before its parameters are made.

    Args:
        ranks: How many processes like this one share the host.
    """

    def __init__(
        self, layer: torch.nn.Module, device: torch.device, ranks: int, logger: logging.Logger
    ) -> None:
        refuse_if(device.type == "meta", "a load format that builds the model on meta")
        self._logger = logger
        self._layer = weakref.ref(layer)  # An engine may wait for it to go.
        self._device, self._ranks, self.threads = device, ranks, cpu_threads(ranks)
        self._host_bytes: int | None = None  #: Known once its model has been built.
        self._gpu_bytes: int | None = None  #: Known once it has been loaded, or if it all fits.
        self._is_split = True
        self.hybrid: Hybrid | None = None
        self._addresses: list[int] = []
        self._homes: dict[int, int] = {}
        self._follower: Follower | None = None
        self._is_stale = False
        _offloads[next(_numbers)] = self

    def _parameters(self) -> list[Tensor]:
        """The experts' own. vLLM also lends a layer its router's bias."""
        layer = self._layer()
        named = () if layer is None else layer.named_parameters(recurse=False)
        return [parameter for name, parameter in named if name.startswith(("w13_", "w2_"))]

    def stored_bytes(self) -> int:
        """Parameters that are on meta will be quantised to 8 bits as they are loaded."""
        return sum(p.numel() if p.is_meta else p.nbytes for p in self._parameters())

    def is_split(self) -> bool:
        """False if the whole model has turned out to fit, and so is on the GPU."""
        if self._host_bytes is None:  # Not every loader tells us when the model has been built.
            settle(self._logger)
        return self._is_split

    def mark_stale(self) -> None:
        """The parameters have been written, or are about to be."""
        self._is_stale = True

    def experts(self, describe: Callable[[], Experts]) -> Hybrid:
        """`describe()` gives all of the layer's experts, from its parameters as they are."""
        if self.hybrid is None or self._addresses != [p.data_ptr() for p in self._parameters()]:
            self._place(describe)
        if self._is_stale and not is_capturing(self._device):
            self.refresh()
        assert self.hybrid is not None
        return self.hybrid

    def _place(self, describe: Callable[[], Experts]) -> None:
        parameters = self._parameters()
        for parameter in parameters:
            if parameter.numel():
                parameter.data = pinned.pinned(parameter.data)
        self._addresses = [parameter.data_ptr() for parameter in parameters]
        whole = describe()
        homes, size = places_of(whole), slices.expert_bytes(whole)
        total = stated_total(whole) or max(homes) + 1
        if self._gpu_bytes is None:
            self._gpu_bytes = min(self._share() // size, len(homes)) * size
        resident = list(homes)[: self._gpu_bytes // size]
        slots = {expert: slot for slot, expert in enumerate(resident)}
        rest = {expert: home for expert, home in homes.items() if expert not in slots}
        gpu = None
        if slots:
            table = slices.table_of(slots, total, self._device)
            allocate = slices.allocating_on(self._device)
            gpu = slices.empty_like(whole, len(slots), allocate, expert_map=table)
        table = slices.table_of(rest, total, torch.device("cpu"))
        on_host = dataclasses.replace(whole, first_expert=0, expert_map=table)
        self.hybrid = Hybrid(gpu, on_host, threads=self.threads)
        self._homes = homes
        self._follower, self._is_stale = None, True

    def _share(self) -> int:
        """Of what is left, so that the bytes that one layer cannot use pass on to the next."""
        waiting = sum(own._host_bytes or 0 for own in _offloads.values() if own._gpu_bytes is None)
        assert self._host_bytes is not None
        return _bytes_left() * self._host_bytes // waiting

    @torch.inference_mode()
    def refresh(self) -> None:
        """Writes all of the GPU's side again, which an engine may have discarded as it slept."""
        if self.hybrid is None:
            return
        if (gpu := self.hybrid.gpu_experts) is not None:
            slices.wait_for(gpu)
            on_host = places_of(self.hybrid.cpu_experts)
            resident = [expert for expert in self._homes if expert not in on_host]
            slices.write_map(gpu, {expert: slot for slot, expert in enumerate(resident)})
            homes = [self._homes[expert] for expert in resident]
            slices.copy_into(gpu, self.hybrid.cpu_experts, homes, wait=False)
            slices.wait_for(gpu)
        self._is_stale = False

    def _step(self) -> None:
        if self.hybrid is None:
            return
        if self._is_stale:
            self.refresh()
        if self._follower is None:  # Only now, so that the engine's warming up does not count.
            self._follower = Follower(self.hybrid, self._homes)
        self._follower.step(self.hybrid)


def _bytes_left() -> int:
    return max((gpu_bytes() or 0) - sum(own._gpu_bytes or 0 for own in _offloads.values()), 0)


def settle(logger: logging.Logger) -> None:
    """Call it when a model has been built, before it is loaded. It checks that the host has room.

    If the budget has room for all the new layers, they move to the GPU.
    """
    new = {own: own.stored_bytes() for own in _offloads.values() if own._host_bytes is None}
    if not new:
        return
    needed, left, first = sum(new.values()), _bytes_left(), next(iter(new))
    in_all, available = needed * first._ranks, host.available_bytes()
    if needed > left and in_all > available:
        raise MemoryError(
            f"With {GPU_BYTES}, all the routed experts are kept in host memory. They need "
            f"{in_all / _GIB:,.1f} GiB, but only {available / _GIB:,.1f} GiB is available."
        )
    for own, size in new.items():
        own._host_bytes = size
        if needed <= left:
            own._is_split, own._gpu_bytes = False, size
            for parameter in (p for p in own._parameters() if not p.is_meta):
                parameter.data = parameter.data.to(own._device)
    if needed > left:
        logger.info(_KEEPS, needed / _GIB, first.threads, left / _GIB)


def mark_all_stale() -> None:
    for offload in _offloads.values():
        offload.mark_stale()


def step() -> None:
    """Call it before each of the engine's steps."""
    for offload in _offloads.values():
        offload._step()
