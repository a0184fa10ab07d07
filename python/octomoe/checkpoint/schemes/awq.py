"""AWQ's 4-bit `gemm` layout.

`qweight` is `[cols, rows / 8]` and `qzeros` is `[groups, rows / 8]`. A word's fields are its rows
0, 2, 4, 6, 1, 3, 5 and 7. `scales` is `[groups, rows]`.
"""

import torch

from octomoe._packing import awq_unpacked
from octomoe.checkpoint.schemes.grid import scaled
from octomoe.checkpoint.schemes.parts import Parts, described, paired
from octomoe.weight import Weight


def read(parts: Parts) -> Weight | None:
    if (parts.key, parts.codes.dtype, parts.rule.packing) != ("qweight", torch.int32, "awq"):
        return None
    words = -(-parts.rows // 8)
    parts.expect(parts.cols, words)
    scale, zero = parts.scales(), parts.extra("qzeros", promised=True)
    assert zero is not None
    groups = max(1, (*scale.shape, 1)[0])
    if (scale.shape, zero.shape, zero.dtype) != (
        (groups, parts.rows),
        (groups, words),
        torch.int32,
    ):
        raise ValueError(
            f"its scales are {described(scale)} and its qzeros {described(zero)}, but they must be "
            f"[groups, {parts.rows}] and int32 [groups, {words}]."
        )
    data = paired(awq_unpacked(parts.codes).T[: parts.rows]).contiguous()
    return scaled(parts, "int4", data, scale.T, awq_unpacked(zero).T[: parts.rows])
