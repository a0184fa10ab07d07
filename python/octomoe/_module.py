"""The base of the modules that hold experts."""

from collections.abc import Callable
from typing import Self

import torch

from octomoe._nests import map_tensors, named_tensors


class HoldingModule(torch.nn.Module):
    """Its parts' tensors are its buffers. They follow it to another device, never to a dtype."""

    def __init__(self, **parts: object) -> None:
        super().__init__()
        self._part_names = tuple(parts)
        self._hold(parts)

    def _hold(self, parts: dict[str, object]) -> None:
        for name, part in parts.items():
            if not isinstance(part, torch.Tensor):
                setattr(self, name, part)
            for path, tensor in named_tensors(part, name):
                self.register_buffer(path, tensor)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        held = next(self.buffers(recurse=False))
        device = fn(held.new_empty(0, dtype=torch.uint8)).device
        if device != held.device:
            parts = {name: getattr(self, name) for name in self._part_names}
            self._hold(
                {
                    name: map_tensors(part, lambda tensor: tensor.to(device))
                    for name, part in parts.items()
                }
            )
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self
