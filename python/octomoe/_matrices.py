"""An `Experts`' two or three matrices as one sequence."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from octomoe.experts import Experts
from octomoe.weight import Weight


def matrices_of(experts: Experts) -> tuple[Weight, ...]:
    """With down last."""
    first = experts.gate_up
    return (*(first if isinstance(first, tuple) else (first,)), experts.down)


def with_matrices(experts: Experts, weights: Sequence[Weight], **options: Any) -> Experts:
    *first, down = weights
    gate_up = (first[0], first[1]) if len(first) == 2 else first[0]
    return dataclasses.replace(experts, gate_up=gate_up, down=down, **options)
