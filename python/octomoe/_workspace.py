"""Scratch memory for calls that bring none."""

import functools
import threading
from collections.abc import Callable

import torch

_per_thread = threading.local()


def source(device: torch.device) -> Callable[[int], torch.Tensor]:
    """Gives uint8 tensors of at least some size, each of which is the caller's until its call ends.

    PyTorch's CUDA allocator caches, and knows streams and graphs. Its CPU allocator would fault in
    fresh pages at every call, so each thread keeps its largest buffer.
    """
    if device.type == "cpu":
        return _kept_buffer
    return functools.partial(torch.empty, dtype=torch.uint8, device=device)


def _kept_buffer(size_bytes: int) -> torch.Tensor:
    kept: torch.Tensor | None = getattr(_per_thread, "buffer", None)
    if kept is None or kept.numel() < size_bytes:
        kept = _per_thread.buffer = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
    return kept
