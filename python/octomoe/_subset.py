"""Which of a model's experts an `Experts` holds."""

import torch

from octomoe.experts import Experts


def looked_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`table[ids]`, and -1 for an id outside the table."""
    inside = ids.clamp(0, len(table) - 1)
    return table[inside].where(inside == ids, -1)


def local_ids(experts: Experts, ids: torch.Tensor) -> torch.Tensor:
    """The index of each global id, or -1, as int64."""
    table, ids = experts.expert_map, ids.long()
    local = ids - experts.first_expert if table is None else looked_up(table, ids).long()
    return local.where((local >= 0) & (local < len(experts.down.data)), -1)


def held_ids(experts: Experts) -> list[int]:
    """The global ids, rising."""
    return list(places_of(experts))


def places_of(experts: Experts) -> dict[int, int]:
    """The index of each global id that is held, by rising id."""
    count, table = len(experts.down.data), experts.expert_map
    if table is None:
        return {experts.first_expert + index: index for index in range(count)}
    return {expert: index for expert, index in enumerate(table.tolist()) if 0 <= index < count}


def stated_total(experts: Experts) -> int | None:
    """The experts over all ranks, if they were given."""
    return experts.num_experts if experts.expert_map is None else len(experts.expert_map)
