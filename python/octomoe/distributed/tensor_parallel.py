"""Every rank has the same tokens, and a slice of each expert."""

import dataclasses

import torch.distributed as dist
from torch import Tensor

from octomoe._batch import Batch
from octomoe._subset import held_ids, stated_total
from octomoe.distributed._coverage import check_slices_tile
from octomoe.distributed._parallel import Parallel
from octomoe.distributed._ranks import Facts
from octomoe.experts import Experts


class TensorParallel(Parallel):
    """Called like `experts`, by all ranks with the same arguments. Each gets the whole result.

    All ranks of `group` construct it together. `add` is applied once, after the reduction.

    Args:
        experts: This rank's slice of `intermediate`, of any width, as from `load(shard=...)`.
            Down's bias counts once: that of the first rank that has one.
        group: By default, all ranks.
    """

    def __init__(self, experts: Experts, group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__(experts, group)
        ranks = self._ranks
        with ranks.failing_together(ranks.compare):
            facts, held = self._layer_facts(), held_ids(experts)
        facts["the set of experts"] = _as_range(held)
        own = (experts.down.bias is not None, experts.origin)
        biased, origins = zip(*ranks.compare(facts, own), strict=True)
        check_slices_tile(self._name, origins)
        total = stated_total(experts)
        if any(origins) and self._has_every_process and total not in (None, len(held)):
            raise ValueError(
                f"{self._name}: the ranks hold {len(held)} of {total} experts, and no process has "
                "the rest. Load each part without experts=."
            )
        if any(biased[: ranks.rank]):
            down = dataclasses.replace(experts.down, bias=None)
            self.experts = dataclasses.replace(experts, down=down)

    def _sums(self, batch: Batch, facts: Facts, workspace: Tensor | None) -> Tensor:
        ranks = self._ranks
        with ranks.failing_together(ranks.agree):
            sums = self._partial_sums(
                batch, batch.x, batch.ids, batch.weights, batch.x_scale, workspace
            )
        ranks.agree(facts | {"the number of tokens": batch.tokens})
        if batch.tokens:
            dist.all_reduce(sums, group=self.group)
        return sums


def _as_range(ids: list[int]) -> range | list[int]:
    """Which is shorter to print."""
    return range(ids[0], ids[-1] + 1) if ids and ids[-1] - ids[0] < len(ids) else ids
