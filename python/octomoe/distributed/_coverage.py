"""Whether the ranks' parts make up one layer. A part whose origin is unknown is taken on trust.

Every rank has every origin, and so raises the same error.
"""

import itertools
from collections.abc import Sequence

from octomoe._origin import Origin

#: One for each rank.
Origins = Sequence[Origin | None]


def check_slices_tile(call: str, origins: Origins) -> None:
    """Each column of `intermediate` must be on exactly one rank."""
    known = sorted(_of_one_layer(call, origins).items(), key=lambda item: item[1].start)
    advice = f"Load each with shard=(rank, {len(origins)})."
    for (rank, own), (other, theirs) in itertools.pairwise(known):
        if theirs.start < own.stop:
            raise ValueError(
                f"{call}: rank {rank} holds {own.columns} and rank {other} {theirs.columns}, but "
                f"the slices must not overlap. {advice}"
            )
    held, whole = sum(own.stop - own.start for _, own in known), known and known[0][1].intermediate
    if len(known) == len(origins) and held != whole:
        raise ValueError(
            f"{call}: the ranks hold {held} of an intermediate of {whole}, but must hold it all. "
            f"{advice}"
        )


def check_slices_alike(call: str, origins: Origins, *, must_be_whole: bool) -> None:
    """All ranks must hold the same columns of `intermediate`."""
    known = _of_one_layer(call, origins)
    for (rank, own), (other, theirs) in itertools.pairwise(known.items()):
        if own != theirs:
            raise ValueError(
                f"{call}: rank {rank} holds {own.columns} and rank {other} {theirs.columns}, but "
                "all must hold the same slice."
            )
    for rank, own in known.items():
        if must_be_whole and own.stop - own.start != own.intermediate:
            raise ValueError(
                f"{call}: rank {rank} holds {own.columns}, and no process has the rest. Load it "
                "without shard."
            )


def _of_one_layer(call: str, origins: Origins) -> dict[int, Origin]:
    """Those that are known, by rank."""
    known = {rank: origin for rank, origin in enumerate(origins) if origin is not None}
    for (rank, own), (other, theirs) in itertools.pairwise(known.items()):
        if own.layer != theirs.layer:
            raise ValueError(
                f"{call}: rank {rank} has a part of {own.layer} and rank {other} of "
                f"{theirs.layer}, but all must be parts of one layer."
            )
    return known
