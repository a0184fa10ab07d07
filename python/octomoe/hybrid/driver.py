"""A CUDA stream, through the driver's own calls.

PyTorch cannot hold a stream until the host writes a word. And the host's experts empty the caches,
after which each of its calls is slow.
"""

import ctypes
import functools
import time
from ctypes import c_uint32, c_uint64, c_void_p

import torch
from torch import Tensor

_AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuStreamSynchronize.argtypes = (c_void_p,)
    library.cuStreamWaitValue32_v2.argtypes = (c_void_p, c_uint64, c_uint32, c_uint32)
    return library


class HostQueue:
    """What stands for the stream while a Hybrid's GPU side is on the CPU."""

    def synchronize(self) -> None:
        pass

    def hold_until(self, flag: Tensor) -> None:
        """Later work waits until this pinned int32 is 1."""
        while not flag:
            time.sleep(0)


class GpuQueue(HostQueue):
    """The current stream, for the thread that makes it. Its device must be current at each use."""

    def __init__(self) -> None:
        self.stream = torch.cuda.current_stream()
        self.stream.synchronize()  # Which gives a new thread its CUDA context.
        self._handle, self._driver = self.stream.cuda_stream, _library()

    def synchronize(self) -> None:
        if status := self._driver.cuStreamSynchronize(self._handle):
            raise _failure("waiting for the inputs", status)

    def hold_until(self, flag: Tensor) -> None:
        wait = self._driver.cuStreamWaitValue32_v2
        if status := wait(self._handle, flag.data_ptr(), 1, _AT_LEAST):
            raise _failure("holding the stream for the host", status)


def _failure(action: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p(b"unknown error")
    _library().cuGetErrorString(status, ctypes.byref(text))
    return RuntimeError(f"Hybrid: CUDA failed while {action}: {(text.value or b'').decode()}.")
