"""A process group, and how its ranks make sure that they agree before they exchange any rows.

Collectives of unlike sizes hang, abort or give garbage. So the ranks first compare the facts that
decide those sizes, and a rank whose own arguments are bad says so, and leaves none waiting.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe._composite import is_capturing

#: What every rank must have alike, by name, as plain values.
Facts = dict[str, object]

_FAILURE = "failure"


def _renamed(name: str, before: str) -> Any:
    """A collective whose name in PyTorch 2.11 is deprecated in later releases."""
    return getattr(dist, name if hasattr(dist, name) else before)


class Ranks:
    def __init__(self, call: str, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError(
                f"{call}: there is no process group. Call torch.distributed.init_process_group "
                "first."
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise arguments.wrong_type(call, "group", group, "a ProcessGroup that has this rank")
        self._call, self.group, self.device = call, group, device
        self.rank, self.world = dist.get_rank(group), dist.get_world_size(group)

    def compare(self, facts: Facts, own: object = None) -> list[Any]:
        """Every rank's `own`. All raise ValueError unless their facts are the same."""
        gathered: list[Any] = [None] * self.world
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            dist.all_gather_object(gathered, (facts, own), self.group)
        everyone = [theirs for theirs, _ in gathered]
        for rank, theirs in enumerate(everyone):
            if _FAILURE in theirs:
                raise ValueError(f"{self._call}: rank {rank} failed with: {theirs[_FAILURE]}")
        differences = [
            f"{name} is {value!r} on rank 0, but {everyone[rank].get(name)!r} on rank {rank}"
            for name, value in everyone[0].items()
            if (rank := next((r for r, own in enumerate(everyone) if own.get(name) != value), 0))
        ]
        if differences:
            raise ValueError(f"{self._call}: the ranks disagree: {'; '.join(differences)}.")
        return [theirs for _, theirs in gathered]

    def agree(self, facts: Facts, counts: Tensor | None = None) -> list[list[int]]:
        """As `compare`, in one small collective, with each rank's `[world]` counts.

        A graph cannot wait for the host, so during a capture nothing is compared.
        """
        if is_capturing(self.device):
            return []
        checksum = zlib.crc32(repr(facts).encode())
        header = torch.full((1, 1 + self.world), checksum, device=self.device)
        if counts is not None:
            header[0, 1:] = counts
        headers = self.all_gather(header).tolist()
        if any(theirs[0] != checksum for theirs in headers):
            self.compare(facts)
        return [theirs[1:] for theirs in headers]

    @contextlib.contextmanager
    def failing_together(self, exchange: Callable[[Facts], object]) -> Iterator[None]:
        """For checks that come just before `exchange`, where the others learn of an error."""
        try:
            yield
        except (TypeError, ValueError) as error:
            with contextlib.suppress(ValueError):
                exchange({_FAILURE: str(error)})
            raise

    def all_gather(self, rows: Tensor) -> Tensor:
        result = rows.new_empty((self.world * len(rows), *rows.shape[1:]))
        _renamed("all_gather_single", "all_gather_into_tensor")(result, rows, group=self.group)
        return result

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        result = rows.new_empty((len(rows) // self.world, *rows.shape[1:]))
        _renamed("reduce_scatter_single", "reduce_scatter_tensor")(result, rows, group=self.group)
        return result

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows, received, sent, group=self.group)
        return result
