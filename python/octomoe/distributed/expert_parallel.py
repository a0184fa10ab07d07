"""Every rank has its own tokens, and its own experts."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from octomoe import _arguments as arguments
from octomoe._batch import Batch
from octomoe._composite import is_capturing
from octomoe._subset import held_ids, looked_up, stated_total
from octomoe.distributed._coverage import check_slices_alike
from octomoe.distributed._packets import Packets
from octomoe.distributed._parallel import Parallel
from octomoe.distributed._ranks import Facts
from octomoe.experts import Experts
from octomoe.sorting import sort

MODES = ("all_to_all", "all_gather")


class ExpertParallel(Parallel):
    """Called like `experts`, by all ranks together, each with its own tokens or with none.

    All ranks of `group` construct it together. `add` is applied once, after the reduction.

    Args:
        experts: This rank's share, of any size. Each expert must be on exactly one rank, and stays
            on the one that has it now.
        group: By default, all ranks.
        mode: `"all_to_all"` sends a token once to each rank that it needs, and adds what comes
            back in the ranks' order. `"all_gather"` sends every token everywhere and
            reduce-scatters the results. Its shapes are fixed, so a CUDA graph can capture it.
        max_tokens: For `"all_gather"`: every rank's tokens are padded to this many.
        fp8: Sends x as FP8, with a scale for each token and 128 columns.
    """

    def __init__(
        self,
        experts: Experts,
        group: "dist.ProcessGroup | None" = None,
        *,
        mode: str = "all_to_all",
        max_tokens: int | None = None,
        fp8: bool = False,
    ) -> None:
        super().__init__(experts, group)
        self.mode, self.max_tokens, self.fp8 = mode, max_tokens, fp8
        ranks = self._ranks
        with ranks.failing_together(ranks.compare):
            facts = self._layer_facts() | self._option_facts()
        own = (held_ids(experts), experts.origin)
        held, origins = zip(*ranks.compare(facts, own), strict=True)
        check_slices_alike(self._name, origins, must_be_whole=self._has_every_process)
        owners = _owners(held, stated_total(experts))
        self._owners = torch.tensor(owners, dtype=torch.int32, device=ranks.device)
        self.experts = dataclasses.replace(experts, num_experts=len(owners))

    def _option_facts(self) -> Facts:
        call = self._name
        arguments.choice(call, "mode", self.mode, MODES)
        most = arguments.optional_integer(call, "max_tokens", self.max_tokens)
        is_fixed = self.mode == "all_gather"
        if (most is None or most < 1) if is_fixed else most is not None:
            raise ValueError(
                f"{call}: max_tokens is {most}, but with mode={self.mode!r} it must be "
                f"{'1 or more' if is_fixed else 'None'}."
            )
        return {
            "intermediate": self.experts.down.shape[2],
            "whether down has a bias": self.experts.down.bias is not None,
            "mode": self.mode,
            "max_tokens": most,
            "fp8": arguments.flag(call, "fp8", self.fp8),
        }

    def _sums(self, batch: Batch, facts: Facts, workspace: Tensor | None) -> Tensor:
        owners = looked_up(self._owners, batch.ids)
        ids = batch.ids.where(owners >= 0, -1)  # Which then fit int32.
        if self.max_tokens is None:
            return self._all_to_all(batch, facts, workspace, ids, owners)
        return self._all_gather(batch, facts, workspace, ids, self.max_tokens)

    def _all_gather(
        self, batch: Batch, facts: Facts, workspace: Tensor | None, ids: Tensor, rows: int
    ) -> Tensor:
        ranks, packets = self._ranks, Packets(batch, fp8=self.fp8)
        with ranks.failing_together(ranks.agree):
            if batch.tokens > rows:
                raise ValueError(
                    f"{self._name}: x has {batch.tokens} tokens, but max_tokens is {rows}."
                )
            self._check_workspace(batch, workspace, ranks.world * rows)
            own = packets.pack(ids, rows)
        ranks.agree(facts)
        sums = self._partial_sums(batch, *packets.unpack(ranks.all_gather(own)), workspace)
        return ranks.reduce_scatter(sums)[: batch.tokens]

    def _all_to_all(
        self, batch: Batch, facts: Facts, workspace: Tensor | None, ids: Tensor, owners: Tensor
    ) -> Tensor:
        ranks, packets = self._ranks, Packets(batch, fp8=self.fp8)
        with ranks.failing_together(ranks.agree):
            if is_capturing(ranks.device):
                raise ValueError(
                    f"{self._name}: mode is 'all_to_all', but in a CUDA graph it must be "
                    "'all_gather'."
                )
            own = packets.pack(ids, batch.tokens)
        # A token's trips are its owners, rising, with -1 for each repeat.
        trips = owners.sort().values
        trips[:, 1:].masked_fill_(trips[:, 1:] == trips[:, :-1], -1)
        order = sort(trips, ranks.world)
        counts = ranks.agree(
            facts | {"whether workspace is given": workspace is not None}, order[2]
        )
        sent, received = counts[ranks.rank], [theirs[ranks.rank] for theirs in counts]
        if workspace is not None:  # Only now is its size known.
            with ranks.failing_together(ranks.agree):
                self._check_workspace(batch, workspace, sum(received))
            ranks.agree({})

        slots = order.slots[: sum(sent)]
        arrived = ranks.all_to_all(own.index_select(0, slots // batch.top_k), sent, received)
        sums = self._partial_sums(batch, *packets.unpack(arrived), workspace)
        return _add_trips(ranks.all_to_all(sums, received, sent), slots, trips)

    def _check_workspace(self, batch: Batch, workspace: Tensor | None, rows: int) -> None:
        if workspace is not None:
            batch.check_workspace(workspace, self.experts.workspace_bytes(rows, batch.top_k))


def _add_trips(returned: Tensor, slots: Tensor, trips: Tensor) -> Tensor:
    """Each token's sum, in FP32 and in the order of `trips`. Row i came back for `slots[i]`."""
    by_token = slots.argsort()
    counts = (trips >= 0).sum(1)
    return functional.embedding_bag(
        by_token, returned.flatten(1).float(), counts.cumsum(0) - counts, mode="sum"
    )


def _owners(held: Sequence[list[int]], total: int | None) -> list[int]:
    """Each expert's rank."""
    owners: dict[int, int] = {}
    for rank, ids in enumerate(held):
        for expert in ids:
            if owners.setdefault(expert, rank) != rank:
                raise ValueError(
                    f"ExpertParallel: expert {expert} is on ranks {owners[expert]} and {rank}, but "
                    "must be on one. Give each rank its first_expert or expert_map."
                )
    missing = next(expert for expert in itertools.count() if expert not in owners)
    if missing < (total or len(owners)):
        raise ValueError(f"ExpertParallel: expert {missing} is on no rank, but must be on one.")
    return [owners[expert] for expert in range(missing)]
