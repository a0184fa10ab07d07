"""The base of the modules that hold experts."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from octomoe._nests import map_tensors, named_tensors, staying_paths


class HoldingModule(torch.nn.Module):
    """Its parts' tensors are its buffers. They follow it to another device, never to a dtype.

    Those of a Hybrid's host experts stay on the host.
    """

    def __init__(self, **parts: object) -> None:
        super().__init__()
        self._part_names = tuple(parts)
        for name, part in parts.items():
            self._hold(name, part)

    def _hold(self, name: str, part: object) -> None:
        """In place of any earlier part of that name."""
        for path, _ in self._named(vars(self).get(name), name):
            delattr(self, path)
        if not isinstance(part, torch.Tensor):
            setattr(self, name, part)
        for path, tensor in self._named(part, name):
            self.register_buffer(path, tensor)

    def _named(self, part: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
        """The buffers' names. `router.bias` must not take that of the part `router_bias`."""
        for path, tensor in named_tensors(part, name):
            yield f"{path}_" if path != name and path in self._part_names else path, tensor

    def _follow_buffers(self) -> None:
        """Rebuilds the parts, after their buffers were replaced."""
        for name in self._part_names:
            setattr(self, name, self._with_buffers(getattr(self, name), name))

    def _with_buffers(self, part: object, name: str) -> object:
        buffers = (getattr(self, path) for path, _ in self._named(part, name))
        return map_tensors(part, lambda _: next(buffers))

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._follow_buffers()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        staying = {
            path for name in self._part_names for path in staying_paths(getattr(self, name), name)
        }
        own = self.named_buffers(recurse=False, remove_duplicate=False)
        moving = {path: tensor for path, tensor in own if path not in staying}
        held = next(iter(moving.values()), None)
        device = held if held is None else fn(held.new_empty(0, dtype=torch.uint8)).device
        if held is not None and device != held.device:
            self._buffers.update({path: tensor.to(device) for path, tensor in moving.items()})
            self._follow_buffers()
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self
