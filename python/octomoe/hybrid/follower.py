"""Keeping one Hybrid's most used experts on the GPU.

Experts move within the tensors that the layer already has, and its maps say where each now is. So
captured graphs stay valid, and a state dict or a pickle is right at any time between steps.
"""

from collections.abc import Mapping

import torch

from octomoe._subset import places_of
from octomoe.hybrid import policy, slices, use
from octomoe.hybrid.experts import Hybrid


class Follower:
    """It heeds the uses from now on.

    Args:
        homes: If the host keeps every expert, the GPU's too: the index there of each global id.
    """

    def __init__(self, layer: Hybrid, homes: Mapping[int, int] | None = None) -> None:
        self._homes, self._steps = homes, 0
        self._counts = use.counts_of(layer.cpu_experts)
        self._seen = [] if self._counts is None else self._counts.tolist()
        self._heat = policy.Heat(len(self._seen) - 1)

    def step(self, layer: Hybrid) -> int:
        """Returns how many experts it has brought to the GPU."""
        self._steps += 1
        if self._steps < policy.ROUND_STEPS:
            return 0
        self._steps = 0
        gpu, counts = layer.gpu_experts, use.counts_of(layer.cpu_experts)
        if gpu is None or counts is None or any(side.batch_invariant for side in layer.sides):
            return 0
        if counts is not self._counts:  # The layer has been given other tensors.
            self._counts, self._seen = counts, [0] * len(counts)
        now = counts.tolist()
        *uses, tokens = (new - old for new, old in zip(now, self._seen, strict=True))
        if tokens < policy.ROUND_TOKENS:
            return 0
        self._seen = now
        self._heat.add(uses, tokens)
        slots, places = places_of(gpu), places_of(layer.cpu_experts)
        swaps = self._heat.swaps(slots, places)
        if swaps:
            self._swap(layer, swaps, slots, places)
        return len(swaps)

    @torch.inference_mode()
    def _swap(
        self,
        layer: Hybrid,
        swaps: list[tuple[int, int]],
        slots: dict[int, int],
        places: dict[int, int],
    ) -> None:
        gpu, host = layer.sides
        pairs = list(zip(slices.expert_tensors(gpu), slices.expert_tensors(host), strict=True))
        slices.wait_for(gpu)  # A graph may still be running, on the GPU and on the host.
        for cold, hot in swaps:
            slot = slots[hot] = slots.pop(cold)
            place = places.pop(hot)
            places[cold] = place if self._homes is None else self._homes[cold]
            for on_gpu, on_host in pairs:
                leaving = on_gpu[slot].clone() if self._homes is None else None
                on_gpu[slot].copy_(on_host[place], non_blocking=True)
                if leaving is not None:
                    on_host[place].copy_(leaving, non_blocking=True)
        slices.write_map(gpu, slots)
        slices.write_map(host, places)
        slices.wait_for(gpu)
