"""Host memory that a GPU can reach."""

import contextlib
import functools
import math
import mmap
import types
from collections.abc import Sequence

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: for every GPU.


class _LockedPages(mmap.mmap):
    def lock(self, address: int) -> None:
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


def host_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """For weights. It is pinned if there is a GPU, and unlike PyTorch's pinned memory it is neither
    rounded up to a power of two nor kept once freed."""
    size = math.prod(shape) * dtype.itemsize
    pages = _LockedPages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    if torch.cuda.is_available():
        pages.lock(memory.data_ptr())
    return memory.view(dtype).view(*shape)


def seen_from(device: torch.device, pinned: torch.Tensor) -> torch.Tensor:
    """A contiguous pinned tensor as one of `device`, whose kernels then reach over the bus."""
    if device.type == "cpu" or pinned.numel() == 0:
        return pinned.to(device)
    interface = {
        "shape": (pinned.nbytes,),
        "typestr": "|u1",
        "data": (pinned.data_ptr(), False),
        "version": 2,
    }
    holder = types.SimpleNamespace(__cuda_array_interface__=interface, owner=pinned)
    return torch.as_tensor(holder, device=device).view(pinned.dtype).view(pinned.shape)
