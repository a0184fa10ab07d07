"""The base of the modules that hold experts."""

from collections.abc import Callable
from typing import Any, Self

import torch

from octomoe._nests import map_tensors, named_tensors


class HoldingModule(torch.nn.Module):
    """Its parts' tensors are its buffers. They follow it to another device, never to a dtype."""

    def __init__(self, **parts: object) -> None:
        super().__init__()
        self._part_names = tuple(parts)
        for name, part in parts.items():
            if not isinstance(part, torch.Tensor):
                setattr(self, name, part)
            for path, tensor in named_tensors(part, name):
                self.register_buffer(path, tensor)

    def _follow_buffers(self) -> None:
        """Rebuilds the parts, after their buffers were replaced."""
        for name in self._part_names:
            setattr(self, name, self._with_buffers(getattr(self, name), name))

    def _with_buffers(self, part: object, name: str) -> object:
        buffers = (getattr(self, path) for path, _ in named_tensors(part, name))
        return map_tensors(part, lambda _: next(buffers))

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._follow_buffers()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        held = next(self.buffers(recurse=False))
        device = fn(held.new_empty(0, dtype=torch.uint8)).device
        if device != held.device:
            own = self.named_buffers(recurse=False, remove_duplicate=False)
            self._buffers.update({path: tensor.to(device) for path, tensor in own})
            self._follow_buffers()
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self
