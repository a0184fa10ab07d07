"""Running host experts on the GPU, a group at a time, while the next group crosses the bus."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from octomoe._subset import local_ids, looked_up
from octomoe.experts import Experts
from octomoe.hybrid import slices

#: The GPU holds two groups. Each costs a pass over the sums, and the last one's products overlap
#: no copy.
GROUP_BYTES = 128 << 20


class Stream:
    """The host experts that a call uses, by its ids, which are on the host."""

    def __init__(self, experts: Experts, ids: Tensor) -> None:
        local = local_ids(experts, ids)
        self._experts, self._local = experts, local
        rows = torch.bincount(local.flatten() + 1, minlength=1 + len(experts.down.data))[1:]
        self._is_used = rows > 0
        self._used = self._is_used.nonzero()[:, 0].tolist()
        self.mean_rows = int(rows.sum()) / max(len(self._used), 1)

    @contextlib.contextmanager
    def groups(
        self, device: torch.device, **options: object
    ) -> Iterator[Iterator[tuple[Experts, Tensor]]]:
        """Starts the copies, and gives each group on `device` with the ids to call it with.

        The call must be on the current stream before the next group is asked for.
        """
        size = min(len(self._used), GROUP_BYTES // slices.expert_bytes(self._experts)) or 1
        starts = range(0, len(self._used), size)
        allocate = slices.allocating_on(device)
        buffers = [
            slices.empty_like(self._experts, size, allocate, expert_map=None, **options)
            for _ in starts[:2]
        ]
        places = looked_up(self._is_used.cumsum(0) - 1, self._local).int().to(device)
        api = torch.get_device_module(device)  # The CPU's streams and events do nothing.
        main, side = api.current_stream(device), api.Stream(device)
        arrived = [api.Event() for _ in buffers]

        def fetch(index: int) -> None:
            """Its buffer is free once the current stream has done all that it has been given."""
            if index < len(starts):
                side.wait_stream(main)
                with api.stream(side):
                    chosen = self._used[starts[index] : starts[index] + size]
                    slices.copy_into(buffers[index % 2], self._experts, chosen, wait=False)
                    arrived[index % 2].record(side)

        def each() -> Iterator[tuple[Experts, Tensor]]:
            for index, start in enumerate(starts):
                arrived[index % 2].wait(main)
                yield buffers[index % 2], places - start
                fetch(index + 2)

        try:
            fetch(0)
            fetch(1)
            yield each()
        finally:
            for event in arrived:  # The caller may then change or free the host's weights.
                event.synchronize()
