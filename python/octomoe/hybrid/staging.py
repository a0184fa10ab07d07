"""How a call's inputs reach the host, and its sums come back.

Allocating would be a noticeable part of a one-token call, so a thread keeps the buffers of its last
call, for any layer that is called alike.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octomoe import _native
from octomoe.hybrid.pinned import seen_from

_per_thread = threading.local()


class Staging:
    """For x and other inputs, or None, of certain shapes, on the current stream."""

    def __init__(self, inputs: Sequence[Any], shape: torch.Size) -> None:
        x = inputs[0]
        host_empty = functools.partial(torch.empty, device="cpu", pin_memory=x.is_cuda)
        with torch.inference_mode(False):  # Later calls may be outside it.
            #: On the host.
            self.inputs: tuple[Any, ...] = tuple(
                t if t is None else host_empty(t.shape, dtype=t.dtype) for t in inputs
            )
            self.host_sums = host_empty(shape, dtype=torch.float32)
            self._host_sums_on_gpu = seen_from(x.device, self.host_sums)
            self.gpu_sums = x.new_empty(shape, dtype=torch.float32)
            #: Set by the host's threads, once `host_sums` is whole.
            self.finished = host_empty(1, dtype=torch.int32)
        if x.is_cuda:  # The allocator does not know that the stream uses them.
            weakref.finalize(self, torch.cuda.current_stream().synchronize).atexit = False

    @staticmethod
    def send(
        inputs: tuple[Any, ...], kind: object, checked_result: Callable[[], Tensor]
    ) -> "Staging":
        """Copies the inputs to the host. By then the stream has also read the last call's sums.

        Args:
            kind: All else that tells calls apart, such as their stream.
            checked_result: Is called first, unless the thread's last call was like this one and the
                inputs are contiguous.
        """
        kept: dict[Any, Staging] = vars(_per_thread)
        staging = kept.get(kind)
        if staging and _native.send(inputs, staging.inputs, staging.gpu_sums):
            return staging
        shape = checked_result().shape
        inputs = tuple(t if t is None else t.contiguous() for t in inputs)
        if staging and _native.send(inputs, staging.inputs, staging.gpu_sums):
            return staging
        kept.clear()
        staging = kept[kind] = Staging(inputs, shape)
        if not _native.send(inputs, staging.inputs, staging.gpu_sums):
            raise TypeError("Hybrid: an input is no plain tensor with data, but each must be.")
        return staging

    def finished_sums(self) -> Tensor:
        """`host_sums`, for the stream's next kernels, which it holds until the host has finished.

        The host's threads need neither this one nor CUDA to finish, so it cannot deadlock.
        """
        _native.hold_until(self.finished, self.gpu_sums)
        return self._host_sums_on_gpu
