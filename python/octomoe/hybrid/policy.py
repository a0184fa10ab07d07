"""Which experts should change sides, from how they have been used of late.

The constants were chosen on Granite's routing: see `examples/hit_rate.py`.
"""

import math
from collections.abc import Iterable, Sequence

#: Experts move only after this many steps, and this many tokens.
ROUND_STEPS, ROUND_TOKENS = 16, 64
#: After this many tokens, a use counts for half.
HALF_LIFE_TOKENS = 256
#: A newcomer must lead a resident by this many deviations, were their uses a matter of chance.
LEAD = 2.0


class Heat:
    """Each expert's recent uses."""

    def __init__(self, experts: int) -> None:
        self._uses = [0.0] * experts

    def add(self, uses: Sequence[int], tokens: int) -> None:
        """As if they had come evenly, so that the start of a long prompt has faded too."""
        ages = tokens * math.log(2) / HALF_LIFE_TOKENS
        old, new = math.exp(-ages), -math.expm1(-ages) / ages
        self._uses = [old * a + new * b for a, b in zip(self._uses, uses, strict=True)]

    def swaps(self, on_gpu: Iterable[int], on_host: Iterable[int]) -> list[tuple[int, int]]:
        """Pairs of a cold expert on the GPU, and the hot one that should have its place."""
        uses = self._uses
        coldest = sorted(on_gpu, key=uses.__getitem__)
        hottest = sorted(on_host, key=uses.__getitem__, reverse=True)
        return [
            (cold, hot)
            for cold, hot in zip(coldest, hottest, strict=False)
            if uses[hot] - uses[cold] > LEAD * math.sqrt(uses[hot] + uses[cold])
        ]
