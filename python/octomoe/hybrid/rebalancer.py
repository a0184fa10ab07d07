"""Placement that follows use, for a program's own loop."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from octomoe import _arguments as arguments
from octomoe._module import HoldingModule
from octomoe.experts import Experts
from octomoe.hybrid import slices
from octomoe.hybrid.experts import Hybrid
from octomoe.hybrid.follower import Follower

_CALL = "Rebalancer"


class Rebalancer:
    """Swaps the experts that have been used most of late onto the GPU.

    Args:
        layers: Hybrids, or modules with some inside, such as `load` and `patch` make.
    """

    def __init__(self, *layers: Hybrid | torch.nn.Module) -> None:
        getters = [getter for holder in layers for getter in _hybrids_in(holder)]
        self._layers = [(get, Follower(_checked(get()))) for get in getters]

    def step(self) -> int:
        """Call it between a model's steps. Returns how many experts have come to the GPU.

        Most calls do nothing. One that moves experts waits for the GPU.
        """
        return sum(follower.step(get()) for get, follower in self._layers)


def _hybrids_in(holder: object) -> Iterator[Callable[[], Hybrid]]:
    """A module builds its parts anew when its buffers change, so they are looked up each time."""
    if isinstance(holder, Hybrid):
        layer = holder
        yield lambda: layer
        return
    if not isinstance(holder, torch.nn.Module):
        raise arguments.wrong_type(_CALL, "layers", holder, "a Hybrid or a torch.nn.Module")
    for module in holder.modules():
        outlines = module._outlines if isinstance(module, HoldingModule) else {}
        for name in (name for name, outline in outlines.items() if outline.kind is Hybrid):
            yield functools.partial(getattr, module, name)


def _checked(layer: Hybrid) -> Hybrid:
    if layer.gpu_experts is None:
        return layer
    gpu, host = layer.sides
    if (
        gpu.expert_map is None
        or host.expert_map is None
        or gpu.expert_map.shape != host.expert_map.shape
    ):
        raise ValueError(
            f"{_CALL}: a layer's sides do not both have an expert_map of one length, but they must "
            "for experts to move."
        )
    if _kind(gpu) != _kind(host):
        raise ValueError(
            f"{_CALL}: a layer's gpu_experts and cpu_experts differ in format, size, layout or "
            "activation, but must be alike for experts to move."
        )
    for side in layer.sides:
        count = len(side.down.data)
        for tensor in slices.expert_tensors(side):
            if tensor.shape[:1] != (count,) or (count > 1 and tensor.stride(0) == 0):
                raise ValueError(
                    f"{_CALL}: a layer's experts share a tensor of shape {list(tensor.shape)}, but "
                    "each must have its own for them to move."
                )
    return layer


def _kind(experts: Experts) -> object:
    parts = (experts.gate_up, experts.down, experts.activation, experts.layout)
    leaves, structure = pytree.tree_flatten(parts)
    return structure, [(t.shape[1:], t.dtype) if isinstance(t, Tensor) else t for t in leaves]
