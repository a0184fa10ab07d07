"""How a call's inputs reach the host, and its sums come back.

The host's experts empty the caches, after which every PyTorch call costs tens of microseconds. So
a thread keeps the buffers of its last call, for any layer that is called alike.
"""

import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octomoe import _workspace
from octomoe.hybrid.pinned import seen_from

_per_thread = threading.local()


class Staging:
    """For inputs (x, ids, ...) of certain shapes on one stream, any but those two perhaps None."""

    def __init__(self, inputs: Sequence[Any], combine: bool) -> None:
        x, ids = inputs[:2]
        shape = x.shape if combine else (*x.shape[:-1], *ids.shape[-1:], *x.shape[-1:])
        host_empty = functools.partial(torch.empty, device="cpu", pin_memory=x.is_cuda)
        with torch.inference_mode(False):  # Later calls may be outside it.
            self._inputs = [t if t is None else host_empty(t.shape, dtype=t.dtype) for t in inputs]
            self.host_sums = host_empty(shape, dtype=torch.float32)
            self._host_sums_on_gpu = seen_from(x.device, self.host_sums)
            self.gpu_sums = x.new_empty(shape, dtype=torch.float32)
            #: Set by the host's threads, once `host_sums` is whole.
            self.finished = host_empty(1, dtype=torch.int32)
        self.host_workspace = functools.partial(_workspace.take, self.host_sums)
        self._targets = [tensor for tensor in self._inputs if tensor is not None]
        self._stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
        if self._stream is not None:  # The allocator does not know that the stream reads them.
            weakref.finalize(self, self._stream.synchronize).atexit = False

    @staticmethod
    def send(inputs: Sequence[Any], combine: bool) -> "Staging":
        """Starts copying them to the host."""
        x = inputs[0]
        place = x.get_device()
        stream = torch._C._cuda_getCurrentRawStream(place) if x.is_cuda else None
        key = (place, stream, combine, [t if t is None else (t.shape, t.dtype) for t in inputs])
        kept: dict[str, Any] = vars(_per_thread)
        if kept.get("key") != key:
            kept.clear()
            kept.update(staging=Staging(inputs, combine), key=key)
        staging: Staging = kept["staging"]
        sources = [tensor for tensor in inputs if tensor is not None]
        if torch.is_grad_enabled():
            sources = [tensor.detach() if tensor.requires_grad else tensor for tensor in sources]
        torch._foreach_copy_(staging._targets, sources, non_blocking=True)
        return staging

    def arrived(self) -> list[Any]:
        """The inputs, on the host. By now the stream has also read the last call's sums."""
        if self._stream is not None:
            self._stream.synchronize()
        return self._inputs

    def finished_sums(self) -> Tensor:
        """`host_sums`, for the stream's next kernels, which it holds until the host has finished.

        The host's threads need neither this one nor CUDA to finish, so it cannot deadlock.
        """
        if self._stream is None:
            while not self.finished:
                time.sleep(0)
            return self.host_sums
        with torch.cuda.device(self._stream.device_index):
            at_least = 0  # CU_STREAM_WAIT_VALUE_GEQ
            status = _wait_value()(self._stream.cuda_stream, self.finished.data_ptr(), 1, at_least)
        if status != 0:
            raise RuntimeError(f"Hybrid: cuStreamWaitValue32 failed with CUDA error {status}.")
        return self._host_sums_on_gpu


@functools.cache
def _wait_value() -> Any:
    """PyTorch has no way to hold a stream until the host writes a word."""
    function = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    function.argtypes = (ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint)
    return function
