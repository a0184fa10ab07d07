"""How often a Hybrid's experts have been chosen.

Every call's ids reach the host anyway, so they are counted there, and reading the counts waits for
nothing. They belong to the host's `expert_map`, which outlasts a module's building its Hybrid anew.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from octomoe.experts import Experts

_counts = WeakIdKeyDictionary()


def counts_of(cpu_experts: Experts) -> Tensor | None:
    """Of each global id, on either side, and last of the tokens. None if no expert can move."""
    if (table := cpu_experts.expert_map) is None:
        return None
    counts: Tensor | None = _counts.get(table)
    if counts is None:
        with torch.inference_mode(False):  # Later calls may be outside it.
            counts = torch.zeros(len(table) + 1, dtype=torch.int64, device="cpu")
        counts = _counts.setdefault(table, counts)
    return counts


def count(cpu_experts: Experts, ids: Tensor) -> None:
    """For a call that the host's threads do not see. `ids` are `[tokens, top_k]`, on the host."""
    if (counts := counts_of(cpu_experts)) is not None:
        is_known = (ids >= 0) & (ids < len(counts) - 1)
        counts += ids[is_known].bincount(minlength=len(counts))
        counts[-1] += is_known.any(1).sum()
