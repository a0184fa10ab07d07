"""Scratch memory for calls that bring none."""

import functools
import threading
from collections.abc import Callable

import torch

_per_thread = threading.local()


def take(beside: torch.Tensor, size_bytes: int) -> torch.Tensor:
    """At least that many bytes on `beside`'s device, which are the caller's until its call ends.

    PyTorch's CUDA allocator caches, and knows streams and graphs. Its CPU allocator would fault in
    fresh pages at every call, so each thread keeps its largest buffer.
    """
    if beside.is_cuda:
        return beside.new_empty(size_bytes, dtype=torch.uint8)
    kept: torch.Tensor | None = getattr(_per_thread, "buffer", None)
    if kept is None or kept.numel() < size_bytes:
        kept = _per_thread.buffer = beside.new_empty(size_bytes, dtype=torch.uint8)
    return kept


def given_or_taken(
    workspace: torch.Tensor | None, beside: torch.Tensor
) -> torch.Tensor | Callable[[int], torch.Tensor]:
    """A workspace as the binding takes it."""
    return functools.partial(take, beside) if workspace is None else workspace
