"""Host memory that a GPU can reach."""

import contextlib
import functools
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_PORTABLE = 1  # cudaHostRegisterPortable: for every GPU.


class _Pages(mmap.mmap):
    def lock(self, address: int) -> None:
        if hasattr(self, "_unlock") or not torch.cuda.is_available():
            return
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(address, len(self), _PORTABLE)
        if status != runtime.cudaError.success:
            raise RuntimeError(
                f"CUDA cannot pin {len(self):,} bytes of host memory for the experts: "
                f"{runtime.cudaGetErrorString(status)}."
            )
        self._unlock = functools.partial(runtime.cudaHostUnregister, address)

    def __del__(self) -> None:
        if hasattr(self, "_unlock"):
            self._unlock()


_by_address: weakref.WeakValueDictionary[int, _Pages] = weakref.WeakValueDictionary()


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """They take no memory until they are written, and can be pinned where they lie."""
    size = math.prod(shape) * dtype.itemsize
    pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    _by_address[memory.data_ptr()] = pages
    return memory.view(dtype).view(*shape)


def pinned(tensor: Tensor) -> Tensor:
    """Itself if it is one of this module's, and otherwise a copy. Without a GPU nothing is pinned.

    Unlike PyTorch's pinned memory, it is neither rounded up to a power of two nor kept once freed.
    """
    address = tensor.untyped_storage().data_ptr()
    if not tensor.is_cpu or address not in _by_address:
        return host_empty(tensor.shape, tensor.dtype).copy_(tensor)
    _by_address[address].lock(address)
    return tensor


def host_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Pinned, for weights."""
    return pinned(untouched_zeros(shape, dtype))
