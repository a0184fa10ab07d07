"""Scratch memory for calls that bring none."""

import threading

import torch

_per_thread = threading.local()


def take(device: torch.device, size_bytes: int) -> torch.Tensor:
    """A uint8 tensor of at least that size, which is the caller's until its call ends.

    PyTorch's CUDA allocator caches, and knows streams and graphs. Its CPU allocator would fault in
    fresh pages at every call, so each thread keeps its largest buffer.
    """
    if device.type != "cpu":
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)
    kept: torch.Tensor | None = getattr(_per_thread, "buffer", None)
    if kept is None or kept.numel() < size_bytes:
        kept = _per_thread.buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    return kept
