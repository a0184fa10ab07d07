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
    if experts.expert_map is None:
        return list(range(experts.first_expert, experts.first_expert + len(experts.down.data)))
    every = torch.arange(len(experts.expert_map), device=experts.expert_map.device)
    return every[local_ids(experts, every) >= 0].tolist()


def stated_total(experts: Experts) -> int | None:
    """The experts over all ranks, if they were given."""
    return experts.num_experts if experts.expert_map is None else len(experts.expert_map)
