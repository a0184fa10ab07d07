"""The buffers through which a call's inputs reach the host, and its sums come back.

At one token every PyTorch call is a noticeable part of the layer, so a thread keeps the buffers
of its last call, for any layer that is called alike.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octomoe.hybrid.pinned import seen_from

_per_thread = threading.local()


class Staging:
    """It serves one stream, whose order keeps each call from overwriting the sums of the last."""

    def __init__(self, key: object, inputs: Sequence[Any], result: Tensor) -> None:
        self._key, device = key, result.device
        on_gpu = device.type == "cuda"

        def host_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=on_gpu)

        with torch.inference_mode(False):  # Later calls may be outside it.
            self._inputs = [
                given if given is None else host_like(given, given.dtype) for given in inputs
            ]
            self.host_sums = host_like(result, torch.float32)
            self.host_sums_on_gpu = seen_from(device, self.host_sums)
            self.gpu_sums = result.new_empty(result.shape, dtype=torch.float32)
        self._targets = [tensor for tensor in self._inputs if tensor is not None]
        self._arrived = torch.Event(device) if on_gpu else None

    @staticmethod
    def of(inputs: Sequence[Any], result: Tensor, check: Callable[[], object]) -> "Staging":
        """Starts copying `inputs`, which may be None, to the host.

        check() comes first, unless the last call's tensors were like these.
        """
        stream = torch.accelerator.current_stream(result.get_device()) if result.is_cuda else None
        key = [
            (given.shape, given.dtype, given.device) if isinstance(given, Tensor) else type(given)
            for given in (*inputs, result)
        ]
        kept: Staging | None = getattr(_per_thread, "staging", None)
        if kept is None or kept._key != (key, stream):
            check()
            kept = _per_thread.staging = None  # Which frees it first.
            kept = _per_thread.staging = Staging((key, stream), inputs, result)
            if stream is not None:  # The allocator does not know that a kernel reads host_sums.
                weakref.finalize(kept, stream.synchronize).atexit = False
        sources = [given for given in inputs if given is not None]
        torch._foreach_copy_(kept._targets, sources, non_blocking=True)
        if kept._arrived is not None:
            kept._arrived.record(stream)
        return kept

    def wait(self) -> list[Any]:
        """The inputs on the host. It does not wait for what the GPU was given since."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._inputs
