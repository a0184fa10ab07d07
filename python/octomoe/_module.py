"""The base of the modules that hold experts."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from octomoe._nests import named_tensors
from octomoe._outline import Outline
from octomoe.hybrid.experts import Hybrid


def _forgetting(change: Callable[..., Any]) -> Callable[..., Any]:
    def forget_and_change(self: "_Buffers", *arguments: Any, **options: Any) -> Any:
        self.built.clear()
        return change(self, *arguments, **options)

    return forget_and_change


class _Buffers(dict[str, Tensor | None]):
    """A module's buffers, and the parts built on them, which any change forgets.

    accelerate and `functional_call` write to this dictionary directly, past the module's methods.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.built: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Buffers, (dict(self),)

    __setitem__ = _forgetting(dict.__setitem__)
    __delitem__ = _forgetting(dict.__delitem__)
    __ior__ = _forgetting(dict.__ior__)
    update = _forgetting(dict.update)
    pop = _forgetting(dict.pop)
    popitem = _forgetting(dict.popitem)
    clear = _forgetting(dict.clear)


class HoldingModule(torch.nn.Module):
    """A module whose attributes are parts such as an Experts, and whose buffers are their tensors.

    The buffers are the only lasting reference to those: once one is replaced, in whatever way, the
    old tensor is let go and the parts are built again when next used. Buffers follow the module to
    another device, never to a dtype. Those of a Hybrid's host experts stay on the host.
    """

    _buffers: _Buffers

    def __init__(self, **parts: object) -> None:
        super().__init__()
        self._buffers = _Buffers()
        self._part_names = tuple(parts)
        self._outlines: dict[str, Outline] = {}  #: Of the parts that have tensors.
        self._staying: dict[str, tuple[str, ...]] = {}  #: For each, its buffers that never move.
        for name, part in parts.items():
            self._hold(name, part)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Which may be asked for before there is any attribute.
            return super().__getattr__(name)
        buffers = self._buffers
        if name in buffers.built:
            return buffers.built[name]
        if name in buffers:
            return buffers[name]
        if name not in self._outlines:
            return super().__getattr__(name)
        if not torch.compiler.is_compiling():
            return self._build(name)
        if self._outlines[name].kind is Hybrid:  # Its calls break the graph anyway.
            return torch.compiler.disable(self._build)(name)
        return self._outlines[name].build(buffers, traced=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_buffers":
            vars(self)[name] = _Buffers(value)
        elif name in vars(self).get("_buffers", ()) and isinstance(value, Tensor):
            self._buffers[name] = value  # Even a Parameter, which would otherwise leave them.
        elif name in vars(self).get("_part_names", ()):
            self._hold(name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        if any(buffer.is_meta for buffer in self.buffers(recurse=False)):
            return f"{type(self).__name__}(on meta)"  # Where its parts cannot be built.
        return super().__repr__()

    def _hold(self, name: str, part: Any) -> None:
        """In place of any earlier part of that name."""
        built = self._buffers.built | {name: part}
        for path in self._outlines.pop(name).names if name in self._outlines else ():
            del self._buffers[path]
        with contextlib.suppress(AttributeError):
            delattr(self, name)
        # `router.bias` must not take the name of the part `router_bias`.
        tensors = {
            f"{path}_" if path != name and path in self._part_names else path: tensor
            for path, tensor in named_tensors(part, name)
        }
        on_host = part.cpu_experts if isinstance(part, Hybrid) else None
        self._staying[name] = tuple(dict(named_tensors(on_host, f"{name}_cpu_experts")))
        if tensors:
            self._outlines[name] = Outline.of(part, iter(tensors))
            self._buffers.update(tensors)
        else:
            super().__setattr__(name, part)
        self._buffers.built.update({key: built[key] for key in built.keys() & self._outlines})

    def _build(self, name: str) -> Any:
        names = self._outlines[name].names
        part = self._buffers.built[name] = self._outlines[name].build(self._buffers)
        self._outlines[name] = Outline.of(part, iter(names))  # Its format or tuning may be new.
        return part

    def _build_ahead(self) -> None:
        """For `torch.compile`. Buffers that are half loaded or on meta raise only when used."""
        for name in self._outlines:
            with contextlib.suppress(TypeError, ValueError):
                self._build(name)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._build_ahead()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        @functools.cache
        def destination(device: torch.device) -> torch.device:
            return fn(torch.zeros(1, dtype=torch.uint8, device=device)).device

        staying = {path for paths in self._staying.values() for path in paths}
        for path, tensor in [*self.named_buffers(recurse=False, remove_duplicate=False)]:
            device = destination(tensor.device)
            if path in staying and device.type != "meta":
                device = torch.device("cpu")
            if device != tensor.device:  # Only `to_empty` gets a tensor off meta.
                move = torch.empty_like if tensor.is_meta else Tensor.to
                self._buffers[path] = move(tensor, device=device)
        if not self._buffers.built:
            self._build_ahead()
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self
